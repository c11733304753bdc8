"""The variables for building, scanning and signing images."""

import logging
import platform
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from environments.runtime.spec import BUILTIN_IMAGE
from kimo.config import BadSetting, parse_setting, parse_size, registry_auth, runtime, text, words
from kimo.core.networks import PUBLIC_REGISTRIES

REGISTRY_PREFIX = r"(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+|[a-z0-9-]+(?=:))(:\d+)?(/[a-z0-9][a-z0-9._-]*)*"

log = logging.getLogger(__name__)


class Registry(NamedTuple):
    prefix: str
    """The host, with any port and path, that its images' names begin with."""
    plain_http: bool
    login: tuple[str, str] | None = None
    auth_file: Path | None = None
    """A file that has the login instead, and that the operator renews before the password expires."""

    def current_login(self) -> tuple[str, str] | None:
        """Return the user and the password, or None if there are none or the file has lost them."""
        try:
            return registry_auth.read_login(self.auth_file, self.prefix) if self.auth_file else self.login
        except ValueError as error:
            log.error("KIMO_REGISTRY_AUTH_FILE is not valid. %s", error)
            return None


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
    guest = text("KIMO_GUEST_IMAGE", "python:3.13-slim")
    builder = text("KIMO_BUILD_IMAGE", "quay.io/buildah/stable:v1")
    return Images(default, text("KIMO_HELPER_IMAGE", default), guest, builder)


def registry() -> Registry | None:
    """Return the registry that built images are pushed to, or None if KIMO_REGISTRY is unset."""
    expected = "a host and a path, as in user:password@registry.example.com/kimo"
    found = parse_setting(
        "KIMO_REGISTRY", "", lambda value: _parse_registry(value) if value else None, expected
    )
    if not (file := _renewable_path("KIMO_REGISTRY_AUTH_FILE")):
        return found
    if not found or found.login:
        raise BadSetting("KIMO_REGISTRY_AUTH_FILE needs KIMO_REGISTRY, with no user or password in it.")
    try:
        registry_auth.read_login(file, found.prefix)
    except ValueError as error:
        raise BadSetting(f"KIMO_REGISTRY_AUTH_FILE is not valid. {error}") from None
    return found._replace(auth_file=file)


def source_registries() -> tuple[Registry, ...]:
    """Return the registries that templates may take images from."""

    def parse(value: str) -> tuple[Registry, ...]:
        if "@" in value:
            raise ValueError
        return () if value == "none" else tuple(map(_parse_registry, value.replace(",", " ").split()))

    expected = "none, or hosts with no login and commas between them, as in docker.io, ghcr.io"
    return parse_setting("KIMO_SOURCE_REGISTRIES", ",".join(PUBLIC_REGISTRIES), parse, expected)


def login(name: str) -> tuple[str, str] | None:
    """Return the user and the password in the variable, or None if it is unset."""

    def parse(value: str) -> tuple[str, str] | None:
        username, password = value.split(":", 1) if value else ("", "")
        return (username, password) if value else None

    return parse_setting(name, "", parse, "user:password")


def interpreter_packages() -> tuple[str, ...]:
    """Return the pip requirements that the sandboxes of the code interpreter's template share."""
    default = (
        "ipykernel<8 e2b-charts<2 deno<3 numpy pandas matplotlib seaborn scipy scikit-learn sympy pillow "
        "openpyxl requests beautifulsoup4"
    )
    value = text("KIMO_INTERPRETER_PACKAGES", default)
    return () if value == "none" else tuple(value.split())


def architecture() -> str:
    """Return the CPU architecture as images name it, such as amd64. The default is this machine's."""
    name = text("KIMO_ARCHITECTURE", platform.machine()).lower()
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(name, name)


def pod_size() -> tuple[float, int, int]:
    """Return a builder's CPUs, MiB of memory and MiB of disk."""
    # A scheduler reserves the disk, and a node with EKS's default of 20 GiB offers about 17.
    default = "1:2048:20480" if runtime() == "local" else "1:2048:12288"
    return parse_setting("KIMO_BUILD_SIZE", default, parse_size, f"cpu:memory MiB:disk MiB, as in {default}")


def signing_key() -> str:
    """Return the signing key's absolute path, or its URI in a key service, or "" if there is none."""
    key = text("KIMO_SIGNING_KEY")
    return key if "://" in key else str(_renewable_path("KIMO_SIGNING_KEY") or "")


def trusted_keys() -> Path | None:
    """Return the file of public keys that signatures are verified with, or None if there is none."""
    if text("KIMO_SIGNING_KEY") and not text("KIMO_TRUSTED_KEYS"):
        raise BadSetting("KIMO_SIGNING_KEY needs KIMO_TRUSTED_KEYS: a file with its public key.")
    if (file := _renewable_path("KIMO_TRUSTED_KEYS")) and not file.is_file():
        raise BadSetting("KIMO_TRUSTED_KEYS is not valid. It must be a file of public keys, like cosign.pub.")
    return file


def required_steps() -> frozenset[str]:
    """Return the build steps that may not be skipped: "scan", "sign", both or neither."""
    synonyms = {"signature": "sign", "signing": "sign"}
    steps = frozenset(synonyms.get(word, word) for word in words("KIMO_REQUIRED_STEPS"))
    if not steps <= {"scan", "sign"}:
        raise BadSetting("KIMO_REQUIRED_STEPS is not valid. It must be scan, sign, or both with a comma.")
    return steps


def _renewable_path(name: str) -> Path | None:
    """Return the variable as an absolute path that still has its links, or None if it is unset.

    The kubelet renews a mounted Secret by pointing the links at new files, and deletes the old ones.
    """
    return Path(text(name)).expanduser().absolute() if text(name) else None


def _parse_registry(value: str) -> Registry:
    """Parse `[scheme://][user:password@]host[/path]`, or raise ValueError. Loopback defaults to HTTP."""
    url = urlsplit(value if "://" in value else f"//{value}")
    prefix = (url.netloc.rpartition("@")[2] + url.path.rstrip("/")).lower()
    if url.scheme not in ("", "http", "https") or not re.fullmatch(REGISTRY_PREFIX, prefix) or url.port == 0:
        raise ValueError
    is_loopback = url.hostname in ("localhost", "127.0.0.1")
    account = (unquote(url.username), unquote(url.password or "")) if url.username else None
    return Registry(prefix, url.scheme == "http" or (is_loopback and not url.scheme), account)
