"""Deleting a project or an organization. `kimo.ops.purge` removes the data once the grace period is over."""
