"""The model families, each written once against `ops.py`."""
