"""Decides whether a version's images may run. It contacts no registry, so it is done at every start."""

import base64
import json
import re
from contextlib import suppress

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from django.conf import settings

from environments.catalog.models import BUILT_IMAGE, PinnedImage, Template
from kimo.core.errors import Invalid

PUBLIC_KEY = re.compile(rb"-----BEGIN PUBLIC KEY-----.+?-----END PUBLIC KEY-----", re.DOTALL)


class Untrusted(Invalid):
    """An image may not run. An anonymous visitor may see the message, so it never names the image."""


def check_images(template: Template) -> None:
    """Raise Untrusted if an image lacks a required scan or signature, or its signature does not verify.

    The operator's own default image is exempt.
    """
    definition, images = template.definition, template.images
    for name in [*definition.given_images, *([BUILT_IMAGE] if definition.containerfile else [])]:
        image = images.get(name) or PinnedImage(name, name)
        if "scan" in settings.REQUIRED_STEPS and not image.scanned:
            raise Untrusted(f"An image of {template} was not scanned, which the operator requires")
        if "sign" in settings.REQUIRED_STEPS and not image.signed:
            raise Untrusted(f"An image of {template} is not signed, which the operator requires")
        must_verify = settings.TRUSTED_KEYS or "sign" in settings.REQUIRED_STEPS
        if image.signed and must_verify and not has_trusted_signature(image):
            raise Untrusted(
                f"The signature of an image of {template} does not verify against KIMO_TRUSTED_KEYS"
            )


def has_trusted_signature(image: PinnedImage) -> bool:
    """Return whether a key in KIMO_TRUSTED_KEYS has signed a cosign payload that names the image's digest."""
    with suppress(ValueError, KeyError, TypeError, OSError):
        payload, signature = base64.b64decode(image.payload), base64.b64decode(image.signature)
        keys = PUBLIC_KEY.findall(settings.TRUSTED_KEYS.read_bytes()) if settings.TRUSTED_KEYS else []
        if any(_is_signed_by(key, payload, signature) for key in keys):
            signed_digest = json.loads(payload)["critical"]["image"]["docker-manifest-digest"]
            return signed_digest == image.pinned.partition("@")[2]
    return False


def _is_signed_by(public_key_pem: bytes, payload: bytes, signature: bytes) -> bool:
    with suppress(InvalidSignature, UnsupportedAlgorithm, ValueError):
        match load_pem_public_key(public_key_pem):
            case ec.EllipticCurvePublicKey() as key:
                key.verify(signature, payload, ec.ECDSA(SHA256()))
                return True
            case rsa.RSAPublicKey() as key:
                key.verify(signature, payload, padding.PKCS1v15(), SHA256())
                return True
    return False
