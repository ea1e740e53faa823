"""Speculation: who proposes draft tokens, and how many pay."""
