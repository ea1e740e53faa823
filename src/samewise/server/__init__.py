"""The HTTP server: routes, limits and metrics around `samewise.protocols`."""
