"""The runtime for one machine: a node process that runs process trees under bubblewrap."""
