"""What runs inside a pod. It is copied there, so it imports only itself and the standard library."""
