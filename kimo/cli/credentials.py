"""The keys that `kimo login` has saved, by the origin of their server."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from kimo.cli.errors import CliError

FORMAT = 1


def path() -> Path:
    return platformdirs.user_config_path("kimo") / "credentials.json"


def load() -> dict[str, str]:
    """Return the saved keys by origin, with the latest login last. Raises CliError for a damaged file."""
    if not path().exists():
        return {}
    with suppress(ValueError):
        match json.loads(path().read_bytes()):
            case {"format": 1, "keys": dict(keys)} if all(isinstance(key, str) for key in keys.values()):
                return keys
    raise CliError(f"{path()} cannot be read. Delete it, and run `kimo login`.")


def store(origin: str, key: str | None) -> None:
    """Save the key as the latest login, or with None forget the origin's. The file is the user's alone."""
    keys = {each: saved for each, saved in load().items() if each != origin} | ({origin: key} if key else {})
    path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path().parent, delete=False) as draft:
        json.dump({"format": FORMAT, "keys": keys}, draft)
    Path(draft.name).replace(path())
