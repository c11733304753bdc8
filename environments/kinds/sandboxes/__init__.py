"""Sandbox sessions: a pod for someone's code, until it is deleted, idle or too old."""
