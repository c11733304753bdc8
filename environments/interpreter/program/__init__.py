"""The interpreter's program. It comes with each call, and runs in the image's own Python, 3.9 or later.

    Kimo -> guest -> `client`, one for each run -> `server`, one for each context -> its kernel

The client is the run's process. When a timeout or a cancellation kills it, the server interrupts the kernel.
"""
