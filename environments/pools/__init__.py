"""Warm pools: spares that run before anyone asks, for every kind of workload."""
