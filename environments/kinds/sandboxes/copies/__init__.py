"""Copies of a session, which have its files and its variables but none of its processes."""
