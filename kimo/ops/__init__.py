"""Health, metrics, retention, restore and set-up. Each runs what the apps register in their `ops` modules."""
