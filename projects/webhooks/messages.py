"""An event as a request, by the Standard Webhooks specification."""

import base64
import hmac
import json
import secrets
import time
from collections.abc import Callable, Iterable
from functools import cache

from projects.webhooks.models import Event

SECRET_PREFIX = "whsec_"


@cache
def _describer() -> Callable[[Event], object]:
    """Made once, which costs more than using it, and late: most processes have no other use for DRF."""
    from projects.webhooks.serializers import EventSerializer

    return EventSerializer().to_representation


def new_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(24)).decode()


def body(event: Event) -> str:
    return json.dumps(_describer()(event), separators=(",", ":"))


def headers(event_id: str, content: str, signing_secrets: Iterable[str]) -> dict[str, str]:
    """The id is the event's, so it is the same in every attempt and every replay."""
    timestamp = str(int(time.time()))
    signed = f"{event_id}.{timestamp}.{content}".encode()
    keys = (base64.b64decode(secret.removeprefix(SECRET_PREFIX)) for secret in signing_secrets)
    signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    return {
        "content-type": "application/json",
        "user-agent": "Kimo",
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }
