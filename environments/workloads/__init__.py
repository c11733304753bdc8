"""What keeps pods in line with rows, for every kind of workload: the watcher, the tick and the sweep."""
