"""Whether a version's images may run. It asks no registry, so it is done for each start."""

import base64
import json
import re
from contextlib import suppress

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from django.conf import settings

from environments.catalog.models import BUILT, Image, Template
from kimo.core.errors import Invalid

PUBLIC_KEY = re.compile(rb"-----BEGIN PUBLIC KEY-----.+?-----END PUBLIC KEY-----", re.DOTALL)


class Untrusted(Invalid):
    pass


def check(template: Template) -> None:
    """The operator's own default image needs neither a scan nor a signature."""
    definition, images = template.definition, template.images
    for name in [*definition.given_images, *([BUILT] if definition.containerfile else [])]:
        image = images.get(name) or Image(name, name)
        # A visitor may read these words, so they leave out where the image is.
        if "scan" in settings.REQUIRED_STEPS and not image.scanned:
            raise Untrusted(f"An image of {template} was not scanned, which the operator requires")
        if "sign" in settings.REQUIRED_STEPS and not image.signed:
            raise Untrusted(f"An image of {template} is not signed, which the operator requires")
        has_keys = settings.TRUSTED_KEYS or "sign" in settings.REQUIRED_STEPS
        if image.signed and has_keys and not verifies(image):
            raise Untrusted(
                f"The signature of an image of {template} does not verify against KIMO_TRUSTED_KEYS"
            )


def verifies(image: Image) -> bool:
    """A trusted key has signed the payload, and the payload names this digest."""
    with suppress(ValueError, KeyError, TypeError, OSError):
        payload, signature = base64.b64decode(image.payload), base64.b64decode(image.signature)
        keys = PUBLIC_KEY.findall(settings.TRUSTED_KEYS.read_bytes()) if settings.TRUSTED_KEYS else []
        if any(_has_signed(key, payload, signature) for key in keys):
            return (
                json.loads(payload)["critical"]["image"]["docker-manifest-digest"]
                == image.pinned.partition("@")[2]
            )
    return False


def _has_signed(pem: bytes, payload: bytes, signature: bytes) -> bool:
    with suppress(InvalidSignature, UnsupportedAlgorithm, ValueError):
        match load_pem_public_key(pem):
            case ec.EllipticCurvePublicKey() as key:
                key.verify(signature, payload, ec.ECDSA(SHA256()))
                return True
            case rsa.RSAPublicKey() as key:
                key.verify(signature, payload, padding.PKCS1v15(), SHA256())
                return True
    return False
