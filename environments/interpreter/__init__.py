"""Runs code in kernels that keep their variables. `program` is the part that runs in a pod."""
