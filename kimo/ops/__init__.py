"""Health, metrics, retention, restore and set-up. Each runs what the apps define in their `ops` modules."""
