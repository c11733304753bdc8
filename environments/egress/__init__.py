"""Egress by host name: the record of what sessions were refused, and the filter's process on Kubernetes."""
