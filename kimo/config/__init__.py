"""The environment's KIMO_ variables, checked. The supervisor reads them too, so Django is not imported."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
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
SHORTEST_TOKEN = 20
SMALLEST_RESERVE_MIB = 64
DEFAULT_TIERS = "0.5:512:2048, 1:2048:4096, 2:4096:8192, 4:8192:16384, 8:16384:32768"


class BadSetting(SystemExit):
    """Ends the process with one line, where a traceback would help nobody."""


def text(name: str, default: str = "") -> str:
    return os.environ.get(name, "").strip() or default


def parsed(name: str, default: str, parse: Callable[[str], T], expected: str) -> T:
    try:
        return parse(text(name, default))
    except ValueError:
        # The value is left out: a URL may hold a password.
        raise BadSetting(f"{name} is not valid. It must be {expected}.") from None


def words(name: str) -> tuple[str, ...]:
    return tuple(text(name).lower().replace(",", " ").split())


def path(name: str) -> Path | None:
    return Path(text(name)).expanduser().resolve() if text(name) else None


def home() -> Home:
    return Home(Path(text("KIMO_HOME") or default_home()).expanduser().resolve())


def secret_key() -> str:
    return text("KIMO_SECRET_KEY") or home().secret_key()


def runtime() -> str:
    return choice("KIMO_RUNTIME", "local", "kubernetes")


def kubeconfig() -> str:
    """Empty means the credentials of the pod that this runs in."""
    return text("KUBECONFIG", "" if text("KUBERNETES_SERVICE_HOST") else "~/.kube/config")


def namespace() -> str:
    return text("KIMO_NAMESPACE", "default")


def choice(name: str, *choices: str) -> str:
    return parsed(name, choices[0], lambda value: choices[choices.index(value.lower())], " or ".join(choices))


def bind() -> tuple[str, int]:
    return text("KIMO_BIND", "127.0.0.1"), port("KIMO_PORT", "8080")


def port(name: str, default: str) -> int:
    return parsed(name, default, _port, "a number from 1 to 65535")


def local_ports() -> range:
    def parse(value: str) -> range:
        first, last = sorted(map(_port, re.split(r"[-:]", value)))
        return range(first, last + 1)

    # Below the range from which the kernel picks ports for outgoing connections.
    return parsed("KIMO_LOCAL_PORTS", "20000-31999", parse, "a first and a last port, as in 20000-31999")


def isolation_is_optional() -> bool:
    """Return whether the local runtime may run any workload on a machine that allows no containers."""
    return choice("KIMO_ISOLATION", "required", "optional") == "optional"


def disk() -> Disk:
    """Return the disk of the home, with the reserve that is kept on it."""

    def parse(value: str) -> int | None:
        if value and int(value) < SMALLEST_RESERVE_MIB:
            raise ValueError
        return int(value) if value else None

    expected = f"a number of MiB, {SMALLEST_RESERVE_MIB} or more"
    return Disk(home().path, "KIMO_HOME", parsed("KIMO_DISK_RESERVE_MIB", "", parse, expected))


def domain() -> str:
    def parse(value: str) -> str:
        name = value.removeprefix("*").strip(".").lower().encode("idna").decode()
        if not re.fullmatch(r"[a-z0-9.-]+", name):
            raise ValueError
        return name

    return parsed("KIMO_DOMAIN", "localhost", parse, "a domain such as example.com, with no scheme or port")


def public_url() -> SplitResult:
    return urlsplit(url("KIMO_PUBLIC_URL", f"http://localhost:{bind()[1]}", "http", "https"))


def database() -> dict[str, Any]:
    """As libpq itself reads the URL, so that all of its options work."""

    def parse(value: str) -> dict[str, Any]:
        # libpq would take a part of such a password for the host or the port, and name it in its errors.
        if re.match(r"\w+://[^?]*[@/][^?]*@", value):
            raise ValueError
        try:
            return conninfo_to_dict(value)
        except ProgrammingError:
            raise ValueError from None

    expected = "a URL that begins with postgresql://, with %40 for @ and %2F for / in its password"
    return parsed("KIMO_DATABASE_URL", home().database_url, parse, expected)


def redis_url() -> str:
    return url("KIMO_REDIS_URL", f"unix://{home().redis_socket}", "redis", "rediss", "unix")


def web_address() -> tuple[str, int] | str:
    def parse(value: str) -> tuple[str, int] | str:
        host, _, port = value.rpartition(":")
        return value if value.startswith("/") else (host or "127.0.0.1", _port(port))

    return parsed(
        "KIMO_WEB_ADDRESS", str(home().sockets / "web"), parse, "host:port, or the path of a socket"
    )


def first_key() -> str:
    def parse(value: str) -> str:
        if not re.fullmatch(r"[!-~]*", value):
            raise ValueError
        return value

    return parsed("KIMO_API_KEY", "", parse, "fit for a header: ASCII with no spaces")


def token(name: str) -> str:
    if text(name) and not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},}}", text(name)):
        raise BadSetting(f"{name} is not valid. It must be {SHORTEST_TOKEN} or more characters, no spaces.")
    return text(name)


def seconds(name: str, default: str) -> float:
    return max(parsed(name, default, parse_duration, 'a duration, such as 90 or "2m"'), 1)


def networks(name: str) -> tuple[str, ...]:
    def parse(value: str) -> tuple[str, ...]:
        return tuple(str(ip_network(cidr, strict=False)) for cidr in value.replace(",", " ").split())

    return parsed(name, "", parse, "CIDRs with commas between them")


def allowed_users() -> tuple[int, ...]:
    def parse(value: str) -> tuple[int, ...]:
        return tuple(0 if word == "root" else int(word) for word in value.lower().replace(",", " ").split())

    return parsed("KIMO_ALLOWED_USERS", "", parse, "users' numbers with commas between them")


def allowed_capabilities() -> tuple[str, ...]:
    def parse(value: str) -> tuple[str, ...]:
        names = tuple(word.removeprefix("CAP_") for word in value.upper().replace(",", " ").split())
        if not all(re.fullmatch(r"[A-Z_]+", name) for name in names):
            raise ValueError
        return names

    return parsed("KIMO_ALLOWED_CAPABILITIES", "", parse, "names such as SETUID, with commas between them")


def tcp_host() -> str:
    def parse(value: str) -> str:
        host = value.strip("[]").lower()
        return host if re.fullmatch(r"[a-z0-9._-]*", host) else str(ip_address(host))

    return parsed("KIMO_TCP_HOST", "", parse, "a host's name or address, with no scheme or port")


def email() -> dict[str, Any]:
    """Django's settings for it. With no server, each message is written to the log."""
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
    expected = f"cpu:memory MiB:disk MiB for each tier, as in {DEFAULT_TIERS}"
    return parsed("KIMO_TIERS", DEFAULT_TIERS, lambda value: list(map(size, value.split(","))), expected)


def object_storage() -> dict[str, Any]:
    """An entry of Django's STORAGES."""
    place = urlsplit(text("KIMO_OBJECTS")) if "://" in text("KIMO_OBJECTS") else None
    if place is None:
        folder = {"location": path("KIMO_OBJECTS") or home().path / "objects", "allow_overwrite": True}
        modes = {"file_permissions_mode": 0o600, "directory_permissions_mode": 0o700}
        return {"BACKEND": "kimo.core.storage.objects.DurableFolder", "OPTIONS": folder | modes}
    if place.scheme != "s3" or not place.netloc or "@" in place.netloc:
        raise BadSetting("KIMO_OBJECTS is not valid. It must be a folder, or s3://bucket/prefix.")
    endpoint = url("KIMO_S3_ENDPOINT", "", "https", "http") if text("KIMO_S3_ENDPOINT") else None
    options = {"bucket_name": place.netloc, "location": place.path.strip("/"), "endpoint_url": endpoint}
    return {"BACKEND": "kimo.core.storage.s3.Bucket", "OPTIONS": options}


def private_paths() -> list[Path]:
    """What no local workload may see. The folders are made, since only what exists can be covered."""
    folders = [path(name) for name in ("KIMO_OBJECTS", "KIMO_SPOOL") if "://" not in text(name)]
    for folder in filter(None, folders):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return [home().path, *filter(None, [*folders, path("KIMO_SIGNING_KEY")])]


def size(value: str) -> tuple[float, int, int]:
    cpu, memory, disk = value.split(":")
    size = float(cpu), int(memory), int(disk)
    if not all(0 < number < 2**31 for number in size):
        raise ValueError
    return size


def _port(value: str) -> int:
    if not 0 < int(value) < 2**16:
        raise ValueError
    return int(value)


def url(name: str, default: str, *schemes: str) -> str:
    def parse(value: str) -> str:
        parts = urlsplit(value)
        if parts.scheme not in schemes or parts.port == 0:
            raise ValueError
        return value.rstrip("/")

    return parsed(name, default, parse, f"a URL that begins with {schemes[0]}://")
