"""Django's PostgreSQL back end, made to get over a restart of the server at once."""
