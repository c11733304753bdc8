"""Where pods run: one narrow interface, with Kubernetes and local processes behind it."""
