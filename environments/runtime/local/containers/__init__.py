"""Runs the node's pods as rootless OCI containers, with crun, pasta and skopeo."""
