"""Adapters for other products' protocols. They call the same lifecycle functions as Kimo's own API."""
