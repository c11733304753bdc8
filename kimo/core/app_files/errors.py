"""The error for a file that Kimo cannot use."""

from kimo.core.errors import Invalid


class InvalidFile(Invalid):
    """A user's file is not valid. `message` names the file, the line if there is one, and the fix."""
