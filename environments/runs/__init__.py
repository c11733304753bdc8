"""Runs, files and terminals: what is done through the guest, in a session or an environment alike."""
