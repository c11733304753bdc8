"""The meter on each node. It records which pods run there, and reports that to Kimo. It needs no Django."""
