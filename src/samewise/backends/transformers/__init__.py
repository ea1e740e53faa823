"""Any text model that transformers can load. It supplies logits and a tokenizer, and samewise does all the rest."""
