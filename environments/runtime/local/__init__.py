"""The runtime for one machine: a node process that runs pods as rootless containers."""
