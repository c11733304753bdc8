"""What all kinds of workload share: the base model, the registry, addresses, logs, views and pages."""
