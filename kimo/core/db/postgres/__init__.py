"""Django's PostgreSQL backend, made to recover at once from a restart of the server."""
