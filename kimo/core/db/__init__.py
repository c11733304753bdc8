"""The state machine, ids, counters and connections: how every app uses PostgreSQL."""
