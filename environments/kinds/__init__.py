"""The kinds of workload. Each is one Django app, with the same files as the others."""
