"""A fourth kind of workload in one folder: a kiosk serves a template until it is deleted."""
