"""Reads a registry's login from a file in the format of Docker's config.json."""

import base64
from pathlib import Path

import msgspec


class Entry(msgspec.Struct):
    auth: str = ""
    username: str = ""
    password: str = ""


class AuthFile(msgspec.Struct):
    auths: dict[str, Entry] = {}


def read_login(file: Path, prefix: str) -> tuple[str, str]:
    """Return the user and the password of the file's most specific entry for the images under `prefix`.

    Raises ValueError, which quotes nothing from the file, if it cannot be read or has no such login.
    """
    try:
        entries = msgspec.json.decode(file.read_bytes(), type=AuthFile).auths
        logins = {_scope(key): _parse_login(entry) for key, entry in entries.items()}
    except OSError as error:
        raise ValueError(f"It cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, ValueError):
        raise ValueError("It must be in the format of Docker's config.json.") from None
    scopes = [scope for scope, login in logins.items() if all(login) and f"{prefix}/".startswith(f"{scope}/")]
    if not scopes:
        raise ValueError(f"It has no user and password for {prefix}.")
    return logins[max(scopes, key=len)]


def _scope(key: str) -> str:
    """Return the host and path that an entry is for. A key with a scheme stands for its whole host."""
    _, has_scheme, name = key.lower().rpartition("://")
    name = name.partition("/")[0] if has_scheme else name.rstrip("/")
    return "docker.io" if name == "index.docker.io" else name


def _parse_login(entry: Entry) -> tuple[str, str]:
    if not entry.auth:
        return entry.username, entry.password
    username, _, password = base64.b64decode(entry.auth).decode().partition(":")
    return username, password
