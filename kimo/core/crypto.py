"""Secrets at rest: hashed where Kimo only checks them, sealed where it must read them again."""

import base64
import hashlib
import json
from contextlib import suppress
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.utils.crypto import salted_hmac

from kimo.core.errors import KimoError

FORMAT = "v1:"


class SecretUnreadable(KimoError):
    status = 409
    code = "secret_unreadable"


def digest(secret: str) -> str:
    """Return the SHA-256 in hex. That suits long random secrets, which need no slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def seal(value: Any, context: str) -> str:
    """Encrypt a JSON value. It opens only with the present KIMO_SECRET_KEY and the same context."""
    return FORMAT + _cipher(context).encrypt(json.dumps(value).encode()).decode()


def unseal(sealed: str, context: str) -> Any:
    """Decrypt a value from `seal`. Raises SecretUnreadable if the context or every key differs."""
    for key in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS):
        with suppress(InvalidToken):
            return json.loads(_cipher(context, key).decrypt(sealed.removeprefix(FORMAT)))
    raise SecretUnreadable(
        "A stored secret cannot be decrypted: KIMO_SECRET_KEY has changed, and the old one is not in "
        "KIMO_SECRET_KEY_FALLBACKS."
    )


def reseal(sealed: str, context: str) -> str:
    """Return the value sealed with the present key, unchanged if it is already. Raises SecretUnreadable."""
    with suppress(InvalidToken):
        _cipher(context).decrypt(sealed.removeprefix(FORMAT))
        return sealed
    return seal(unseal(sealed, context), context)


def _cipher(context: str, secret_key: str | None = None) -> Fernet:
    key = salted_hmac("kimo.seal", context, secret_key, algorithm="sha256").digest()
    return Fernet(base64.urlsafe_b64encode(key))
