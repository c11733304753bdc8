"""What the console's pages are built from. Only the web process imports it."""
