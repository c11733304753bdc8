"""The network helper: one small process for each pod, which owns its namespaces and relays its ports.

It starts for every pod and stays in memory, so it imports only a few modules of the standard library.
"""
