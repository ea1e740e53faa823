"""The HTTP server. A dialect only renames fields and shapes replies; the resolver decides everything else."""
