"""Any text model that transformers can load. Its code runs the model and the tokenizer, and ours the rest."""
