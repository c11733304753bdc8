"""Secrets at rest: hashed where Kimo only checks them, sealed where it must read them again."""

import base64
import hashlib
import json
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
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
    """Encrypt a JSON value. It opens only with KIMO_SECRET_KEY and the same context."""
    return FORMAT + _cipher(context).encrypt(json.dumps(value).encode()).decode()


def unseal(sealed: str, context: str) -> Any:
    """Decrypt a value from `seal`. Raises SecretUnreadable if KIMO_SECRET_KEY or the context differs."""
    try:
        return json.loads(_cipher(context).decrypt(sealed.removeprefix(FORMAT)))
    except InvalidToken:
        raise SecretUnreadable("A stored secret cannot be decrypted: KIMO_SECRET_KEY has changed.") from None


def _cipher(context: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(salted_hmac("kimo.seal", context, algorithm="sha256").digest()))
