import secrets

# Lower case and digits only, so that an id fits in a host name, a pod's name and a label.
ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"


def random_label(length: int) -> str:
    return "".join(secrets.choice(ALPHABET) for _ in range(length))


def new_id(prefix: str) -> str:
    return f"{prefix}-{random_label(20)}"
