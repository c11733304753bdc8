"""The code by which a person shows the console that a `kimo login` is their own. It imports no Django."""

import hashlib

# No two of these look alike.
ALPHABET = "BCDFGHJKLMNPQRSTVWXZ"


def derive_code(key_digest: str) -> str:
    """Return the eight letters that go with the digest of a key's secret, with a hyphen in the middle."""
    letters = "".join(
        ALPHABET[byte % len(ALPHABET)] for byte in hashlib.sha256(key_digest.encode()).digest()[:8]
    )
    return f"{letters[:4]}-{letters[4:]}"
