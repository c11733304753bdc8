"""Workspace environments: web apps with a disk that lasts, which sleep when idle and wake on a request."""
