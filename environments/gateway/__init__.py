"""The reverse proxy on Kimo's port. It wakes workloads on demand, and sends all other hosts to web."""
