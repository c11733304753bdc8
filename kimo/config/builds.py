"""The variables for building, scanning and signing images."""

import platform
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from environments.runtime.spec import BUILTIN_IMAGE
from kimo.config import BadSetting, parsed, path, runtime, size, text, words
from kimo.core.networks import PUBLIC_REGISTRIES

REGISTRY_PREFIX = r"(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+|[a-z0-9-]+(?=:))(:\d+)?(/[a-z0-9][a-z0-9._-]*)*"


class Registry(NamedTuple):
    prefix: str
    """A host, and any path."""
    plain_http: bool
    login: tuple[str, str] | None = None


class Images(NamedTuple):
    default: str
    helper: str
    guest: str
    builder: str


def images(runtime: str) -> Images:
    """Return the images that Kimo itself chooses. The local runtime's built-in one needs no pull."""
    if runtime == "local":
        return Images(text("KIMO_DEFAULT_IMAGE", BUILTIN_IMAGE), BUILTIN_IMAGE, BUILTIN_IMAGE, BUILTIN_IMAGE)
    default = text("KIMO_DEFAULT_IMAGE", "python:3.13-slim")
    guest, builder = (
        text("KIMO_GUEST_IMAGE", "python:3.13-slim"),
        text("KIMO_BUILD_IMAGE", "quay.io/buildah/stable:v1"),
    )
    return Images(default, text("KIMO_HELPER_IMAGE", default), guest, builder)


def registry() -> Registry | None:
    expected = "a host and a path, as in user:password@registry.example.com/kimo"
    return parsed("KIMO_REGISTRY", "", lambda value: _registry(value) if value else None, expected)


def source_registries() -> tuple[Registry, ...]:
    def parse(value: str) -> tuple[Registry, ...]:
        if "@" in value:
            raise ValueError
        return tuple(map(_registry, value.replace(",", " ").split()))

    return parsed(
        "KIMO_SOURCE_REGISTRIES",
        ",".join(PUBLIC_REGISTRIES) if runtime() == "local" else "",
        parse,
        "hosts with no login and commas between them, as in docker.io, ghcr.io",
    )


def login(name: str) -> tuple[str, str] | None:
    def parse(value: str) -> tuple[str, str] | None:
        username, password = value.split(":", 1) if value else ("", "")
        return (username, password) if value else None

    return parsed(name, "", parse, "user:password")


def architecture() -> str:
    """As images name it."""
    name = text("KIMO_ARCHITECTURE", platform.machine()).lower()
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(name, name)


def pod_size() -> tuple[float, int, int]:
    return parsed("KIMO_BUILD_SIZE", "1:2048:20480", size, "cpu:memory MiB:disk MiB, as in 1:2048:20480")


def signing_key() -> str:
    """A file, or cosign's address of a key in a key service."""
    return (
        text("KIMO_SIGNING_KEY") if "://" in text("KIMO_SIGNING_KEY") else str(path("KIMO_SIGNING_KEY") or "")
    )


def trusted_keys() -> Path | None:
    if text("KIMO_SIGNING_KEY") and not text("KIMO_TRUSTED_KEYS"):
        raise BadSetting("KIMO_SIGNING_KEY needs KIMO_TRUSTED_KEYS: a file with its public key.")
    if (file := path("KIMO_TRUSTED_KEYS")) and not file.is_file():
        raise BadSetting(
            "KIMO_TRUSTED_KEYS is not valid. It must be a file of public keys, such as cosign.pub."
        )
    return file


def required_steps() -> frozenset[str]:
    steps = frozenset(
        "sign" if word in ("signature", "signing") else word for word in words("KIMO_REQUIRED_STEPS")
    )
    if not steps <= {"scan", "sign"}:
        raise BadSetting("KIMO_REQUIRED_STEPS is not valid. It must be scan, sign, or both with a comma.")
    return steps


def _registry(value: str) -> Registry:
    url = urlsplit(value if "://" in value else f"//{value}")
    prefix = (url.netloc.rpartition("@")[2] + url.path.rstrip("/")).lower()
    if url.scheme not in ("", "http", "https") or not re.fullmatch(REGISTRY_PREFIX, prefix) or url.port == 0:
        raise ValueError
    is_loopback = url.hostname in ("localhost", "127.0.0.1")
    account = (unquote(url.username), unquote(url.password or "")) if url.username else None
    return Registry(prefix, url.scheme == "http" or (is_loopback and not url.scheme), account)
