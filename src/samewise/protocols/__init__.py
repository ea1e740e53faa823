"""Bodies in, bodies out, with no HTTP. A dialect only renames fields and shapes replies; the resolver does the rest."""
