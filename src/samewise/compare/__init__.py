"""Checks samewise's answers against transformers'."""
