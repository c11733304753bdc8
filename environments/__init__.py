"""Everything that has a pod."""
