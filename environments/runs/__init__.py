"""Runs, files and terminals: what users do through the guest, in a session or an environment."""
