"""What the E2B SDK expects of a server. Its sandboxes are sessions."""
