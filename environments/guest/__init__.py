"""The guest, Kimo's agent that runs commands and moves files in a pod, and Kimo's client for it."""
