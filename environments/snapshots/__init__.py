"""Saved workspaces, in blocks that the snapshots of one organization share."""
