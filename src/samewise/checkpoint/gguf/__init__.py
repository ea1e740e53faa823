"""GGUF files, read as the transformers checkpoints that they were made from."""
