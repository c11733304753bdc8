"""Pauses that outlast a pod, in which a session keeps its memory for an hour and its files after that."""
