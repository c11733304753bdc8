"""A session's own egress, which narrows its template's, and can be changed while it runs."""
