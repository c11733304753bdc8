"""The meter on each node: it writes down which pods it sees running, and tells Kimo. It needs no Django."""
