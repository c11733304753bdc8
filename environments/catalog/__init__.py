"""Templates: one catalog for every kind of workload."""
