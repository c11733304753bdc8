"""Who owns what: organizations, their members and keys, and the projects that group workloads."""
