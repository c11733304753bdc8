"""The body, headers and secrets of webhook requests, by the Standard Webhooks specification."""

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
def _get_event_serializer() -> Callable[[Event], object]:
    """Return a function that serializes an event. It is cached for speed, and lazy to avoid loading DRF."""
    from projects.webhooks.serializers import EventSerializer

    return EventSerializer().to_representation


def generate_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(24)).decode()


def build_body(event: Event) -> str:
    return json.dumps(_get_event_serializer()(event), separators=(",", ":"))


def build_headers(event_id: str, body: str, signing_secrets: Iterable[str]) -> dict[str, str]:
    """Return the headers, with a signature for each secret. Every attempt and replay has the event's id."""
    timestamp = str(int(time.time()))
    signed = f"{event_id}.{timestamp}.{body}".encode()
    keys = (base64.b64decode(secret.removeprefix(SECRET_PREFIX)) for secret in signing_secrets)
    signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    return {
        "content-type": "application/json",
        "user-agent": "Kimo",
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }
