"""The waking proxy. It owns Kimo's port, and passes hosts that are not workloads on to the web process."""
