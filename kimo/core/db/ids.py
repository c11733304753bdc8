import re
import secrets

# Lower case and digits only, so that an id fits in a host name, a pod's name and a label.
ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"
ID = re.compile(rf"\b[a-z]{{3}}-[{ALPHABET}]{{20}}\b")


def random_label(length: int) -> str:
    return "".join(secrets.choice(ALPHABET) for _ in range(length))


def new_id(prefix: str) -> str:
    return f"{prefix}-{random_label(20)}"


def find_id(text: str) -> str | None:
    """Return the first Kimo object id in the text, or None."""
    return found[0] if (found := ID.search(text)) else None
