"""The test cluster: a real Kubernetes control plane, with stand-in nodes that run real processes."""
