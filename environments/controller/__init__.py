"""What keeps pods in line with rows: the watcher, the sweep, helper pods and starting the guest."""
