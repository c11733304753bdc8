"""The helper that runs commands and moves files inside a workload, and Kimo's client of it."""
