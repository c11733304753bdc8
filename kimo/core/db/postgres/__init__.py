"""Django's PostgreSQL backend, made to recover at once from a restart, and to work through PgBouncer."""
