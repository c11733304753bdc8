"""The code that runs in pods. It is copied there, so it imports only itself and the standard library."""
