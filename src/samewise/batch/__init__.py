"""Whole files: every row answered in order, with bounded memory, and resumed after any interruption."""
