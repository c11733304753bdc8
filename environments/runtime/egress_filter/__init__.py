"""The egress filter, which carries out the host names in a pod's `egress`, on both runtimes.

It is the pod's name server, and answers for an allowed name with its own address. It then reads the name
that each connection is for, looks that up itself, and relays the bytes. It imports no Django.
"""
