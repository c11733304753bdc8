"""Kimo's wiring: settings, routes, processes and the `kimo` command."""
