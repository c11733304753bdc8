"""What Kimo sells, what has been used of it, and what is owed for that."""
