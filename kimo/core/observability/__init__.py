"""Logs, heartbeats, liveness probes, metric totals and the results of health checks."""
