"""Reads and validates the KIMO_ environment variables. The supervisor uses it, so it imports no Django."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from kimo.core.durations import parse_duration
from kimo.core.storage.disk import Disk
from kimo.stack.home import Home, default_home

T = TypeVar("T")
MIN_TOKEN_LENGTH = 20
MIN_RESERVE_MIB = 64
DEFAULT_TIERS = "0.5:512:2048, 1:2048:4096, 2:4096:8192, 4:8192:16384, 8:16384:32768"


class BadSetting(SystemExit):
    """A variable has an invalid value. This ends the process with one line and no traceback."""


def text(name: str, default: str = "") -> str:
    """Return the environment variable, stripped, or the default if it is unset or blank."""
    return os.environ.get(name, "").strip() or default


def parse_setting(name: str, default: str, parse: Callable[[str], T], expected: str) -> T:
    """Return `parse` of the environment variable. On ValueError, raise BadSetting with what is `expected`."""
    try:
        return parse(text(name, default))
    except ValueError:
        # The value is left out: a URL may hold a password.
        raise BadSetting(f"{name} is not valid. It must be {expected}.") from None


def words(name: str) -> tuple[str, ...]:
    """Return the variable's words in lower case. Commas or spaces separate them."""
    return tuple(text(name).lower().replace(",", " ").split())


def parse_list(name: str, parse: Callable[[str], T], expected: str) -> tuple[T, ...]:
    """Return `parse` of each of the variable's words. Raises BadSetting if that raises ValueError."""
    return parse_setting(
        name, "", lambda _: tuple(map(parse, words(name))), f"{expected} with commas between them"
    )


def require_match(pattern: str, value: str) -> str:
    """Return the value, or raise ValueError unless all of it matches the pattern."""
    if not re.fullmatch(pattern, value):
        raise ValueError
    return value


def path(name: str) -> Path | None:
    """Return the variable as an absolute path, or None if it is unset."""
    return Path(text(name)).expanduser().resolve() if text(name) else None


def home() -> Home:
    return Home(Path(text("KIMO_HOME") or default_home()).expanduser().resolve())


def secret_key() -> str:
    """Return KIMO_SECRET_KEY, or else the key that is generated once and kept in KIMO_HOME."""
    return text("KIMO_SECRET_KEY") or home().secret_key()


def old_secret_keys() -> list[str]:
    """Return the keys in KIMO_SECRET_KEY_FALLBACKS, split at white space since a key may hold commas."""
    return text("KIMO_SECRET_KEY_FALLBACKS").split()


def runtime() -> str:
    return choice("KIMO_RUNTIME", "local", "kubernetes")


def kubeconfig() -> str:
    """Return the path of the kubeconfig, or "" to use the credentials of the pod that this runs in."""
    return text("KUBECONFIG", "" if text("KUBERNETES_SERVICE_HOST") else "~/.kube/config")


def namespace() -> str:
    return text("KIMO_NAMESPACE", "default")


def workspace_claim() -> str:
    """Return the name of the claim that workspaces share, or "" if KIMO_WORKSPACE_CLAIM is `none`."""
    name = text("KIMO_WORKSPACE_CLAIM", "kimo-workspaces")
    return "" if name.lower() == "none" else name


def choice(name: str, *choices: str) -> str:
    """Return the variable in lower case, which must be one of the choices. The first is the default."""
    return parse_setting(
        name, choices[0], lambda value: choices[choices.index(value.lower())], " or ".join(choices)
    )


def bind() -> tuple[str, int]:
    """Return the host and the port on which the gateway listens."""
    return text("KIMO_BIND", "127.0.0.1"), port("KIMO_PORT", "8080")


def port(name: str, default: str) -> int:
    return parse_setting(name, default, _parse_port, "a number from 1 to 65535")


def local_ports() -> range:
    """Return the range of host ports that the local runtime may give to pods."""

    def parse(value: str) -> range:
        first, last = sorted(map(_parse_port, re.split(r"[-:]", value)))
        return range(first, last + 1)

    # Below the range from which the kernel picks ports for outgoing connections.
    return parse_setting(
        "KIMO_LOCAL_PORTS", "20000-31999", parse, "a first and a last port, as in 20000-31999"
    )


def isolation_is_optional() -> bool:
    """Return whether any workload may run on a machine or a cluster that cannot isolate it."""
    return choice("KIMO_ISOLATION", "required", "optional") == "optional"


def disk() -> Disk:
    """Return the disk of KIMO_HOME, with the reserve that is kept free on it."""

    def parse(value: str) -> int | None:
        if value and int(value) < MIN_RESERVE_MIB:
            raise ValueError
        return int(value) if value else None

    expected = f"a number of MiB, {MIN_RESERVE_MIB} or more"
    return Disk(home().path, "KIMO_HOME", parse_setting("KIMO_DISK_RESERVE_MIB", "", parse, expected))


def domain() -> str:
    """Return KIMO_DOMAIN in lower-case ASCII, without any leading `*.`."""

    def parse(value: str) -> str:
        name = value.removeprefix("*").strip(".").lower()
        return require_match(r"[a-z0-9.-]+", name.encode("idna").decode())

    return parse_setting(
        "KIMO_DOMAIN", "localhost", parse, "a domain such as example.com, with no scheme or port"
    )


def public_url() -> SplitResult:
    return urlsplit(url("KIMO_PUBLIC_URL", f"http://localhost:{bind()[1]}", "http", "https"))


def database() -> dict[str, Any]:
    """Return the connection parameters in KIMO_DATABASE_URL, parsed by libpq so that all its options work."""

    def parse(value: str) -> dict[str, Any]:
        # libpq would take a part of such a password for the host or the port, and name it in its errors.
        if re.match(r"\w+://[^?]*[@/][^?]*@", value):
            raise ValueError
        try:
            return conninfo_to_dict(value)
        except ProgrammingError:
            raise ValueError from None

    expected = "a URL that begins with postgresql://, with %40 for @ and %2F for / in its password"
    return parse_setting("KIMO_DATABASE_URL", home().database_url, parse, expected)


def redis_url() -> str:
    return url("KIMO_REDIS_URL", f"unix://{home().redis_socket}", "redis", "rediss", "unix")


def web_address() -> tuple[str, int] | str:
    """Return where the web process listens: a host and a port, or the path of a Unix socket."""

    def parse(value: str) -> tuple[str, int] | str:
        host, _, port = value.rpartition(":")
        return value if value.startswith("/") else (host or "127.0.0.1", _parse_port(port))

    return parse_setting(
        "KIMO_WEB_ADDRESS", str(home().sockets / "web"), parse, "host:port, or a socket's path"
    )


def first_key() -> str:
    """Return the secret that the operator has chosen for the first API key, or "" for a random one."""
    expected = "ASCII with no spaces, to fit in a header"
    return parse_setting("KIMO_API_KEY", "", partial(require_match, r"[!-~]*"), expected)


def token(name: str) -> str:
    """Return the token in the variable, or "" if it is unset. Raises BadSetting if it is not valid."""
    if text(name) and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", text(name)):
        raise BadSetting(f"{name} is not valid. It must be {MIN_TOKEN_LENGTH} or more characters, no spaces.")
    return text(name)


def seconds(name: str, default: str) -> float:
    """Return the duration in the variable as seconds, raised to 1 if it is less."""
    return max(parse_setting(name, default, parse_duration, 'a duration, such as 90 or "2m"'), 1)


def networks(name: str) -> tuple[str, ...]:
    return parse_list(name, lambda cidr: str(ip_network(cidr, strict=False)), "CIDRs")


def allowed_users() -> tuple[int, ...]:
    return parse_list("KIMO_ALLOWED_USERS", lambda user: 0 if user == "root" else int(user), "users' numbers")


def allowed_capabilities() -> tuple[str, ...]:
    """Return the names in KIMO_ALLOWED_CAPABILITIES, in upper case and without CAP_."""

    def parse(name: str) -> str:
        return require_match(r"[A-Z_]+", name.upper().removeprefix("CAP_"))

    return parse_list("KIMO_ALLOWED_CAPABILITIES", parse, "names such as SETUID,")


def tcp_host() -> str:
    """Return the host name or IP address in KIMO_TCP_HOST, or "" if it is unset."""

    def parse(value: str) -> str:
        host = value.strip("[]").lower()
        return host if re.fullmatch(r"[a-z0-9._-]*", host) else str(ip_address(host))

    return parse_setting("KIMO_TCP_HOST", "", parse, "a host's name or address, with no scheme or port")


def email() -> dict[str, Any]:
    """Return Django's email settings. Without KIMO_EMAIL_URL, each message is printed instead of sent."""
    if not text("KIMO_EMAIL_URL"):
        return {"EMAIL_BACKEND": "django.core.mail.backends.console.EmailBackend"}
    ports = {"smtp": 25, "smtp+tls": 587, "smtps": 465}
    server = urlsplit(url("KIMO_EMAIL_URL", "", *ports))
    return {
        "EMAIL_HOST": server.hostname,
        "EMAIL_PORT": server.port or ports[server.scheme],
        "EMAIL_HOST_USER": unquote(server.username or ""),
        "EMAIL_HOST_PASSWORD": unquote(server.password or ""),
        "EMAIL_USE_TLS": server.scheme == "smtp+tls",
        "EMAIL_USE_SSL": server.scheme == "smtps",
    }


def tiers() -> list[tuple[float, int, int]]:
    """Return the CPUs, MiB of memory and MiB of disk of each tier in KIMO_TIERS."""
    expected = f"cpu:memory MiB:disk MiB for each tier, as in {DEFAULT_TIERS}"
    return parse_setting(
        "KIMO_TIERS", DEFAULT_TIERS, lambda value: list(map(parse_size, value.split(","))), expected
    )


def object_storage() -> dict[str, Any]:
    """Return the entry of Django's STORAGES for KIMO_OBJECTS, which is a folder or an S3 bucket."""
    location = urlsplit(text("KIMO_OBJECTS")) if "://" in text("KIMO_OBJECTS") else None
    if location is None:
        folder = {"location": path("KIMO_OBJECTS") or home().path / "objects", "allow_overwrite": True}
        modes = {"file_permissions_mode": 0o600, "directory_permissions_mode": 0o700}
        return {"BACKEND": "kimo.core.storage.objects.DurableFileStorage", "OPTIONS": folder | modes}
    if location.scheme != "s3" or not location.netloc or "@" in location.netloc:
        raise BadSetting("KIMO_OBJECTS is not valid. It must be a folder, or s3://bucket/prefix.")
    endpoint = url("KIMO_S3_ENDPOINT", "", "https", "http") if text("KIMO_S3_ENDPOINT") else None
    options = {"bucket_name": location.netloc, "location": location.path.strip("/"), "endpoint_url": endpoint}
    return {"BACKEND": "kimo.core.storage.s3.BucketStorage", "OPTIONS": options}


def private_paths() -> list[Path]:
    """Return the paths to hide from local workloads. Folders are created, since a mount needs a target."""
    folders = [path(name) for name in ("KIMO_OBJECTS", "KIMO_SPOOL") if "://" not in text(name)]
    for folder in filter(None, folders):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return [home().path, *filter(None, [*folders, path("KIMO_SIGNING_KEY")])]


def parse_size(value: str) -> tuple[float, int, int]:
    """Parse "cpu:memory:disk" into three positive numbers, or raise ValueError."""
    cpu, memory, disk = value.split(":")
    numbers = float(cpu), int(memory), int(disk)
    if not all(0 < number < 2**31 for number in numbers):
        raise ValueError
    return numbers


def _parse_port(value: str) -> int:
    if not 0 < int(value) < 2**16:
        raise ValueError
    return int(value)


def url(name: str, default: str, *schemes: str) -> str:
    """Return the URL in the variable, without a final slash. It must have one of the schemes."""

    def parse(value: str) -> str:
        parts = urlsplit(value)
        if parts.scheme not in schemes or parts.port == 0:
            raise ValueError
        return value.rstrip("/")

    return parse_setting(name, default, parse, f"a URL that begins with {schemes[0]}://")
