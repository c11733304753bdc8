"""Object storage, the spool for files on their way there, and the check for a full disk."""
