"""The embedded stack: PostgreSQL, Redis and every Kimo process, under one supervisor."""
