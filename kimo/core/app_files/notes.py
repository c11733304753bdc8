"""Notes: remarks for the user that are not errors, such as which files were left out."""

from collections.abc import Callable

MAX_LISTED = 20

NoteWriter = Callable[[str], None]
"""A function that is given each note. The CLI prints them, and the server collects them."""


def format_names(names: list[str], total: int) -> str:
    """Return the first MAX_LISTED names with commas between them, and how many of `total` are not shown."""
    shown = names[:MAX_LISTED]
    return ", ".join(shown) + (f", and {total - len(shown):,} more" if total > len(shown) else "")
