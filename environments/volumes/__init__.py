"""Disks that outlive sessions, and serve one at a time."""
