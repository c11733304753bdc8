"""Launch links, at which each person gets an environment of their own."""
