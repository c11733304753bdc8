"""What Kimo sells."""
