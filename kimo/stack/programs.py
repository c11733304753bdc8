"""Finds PostgreSQL, Redis and bubblewrap on the machine, or fetches them from conda-forge."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from glob import glob
from pathlib import Path

import platformdirs

from kimo import config

POSTGRES_VERSION = 17
OLDEST_POSTGRES = 14
POSTGRES_PLACES = ("/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql*/bin")
OLDEST_REDIS = (6, 2)
OLDEST_BUBBLEWRAP = (0, 7)


def postgres(major: int | None) -> Path:
    """The folder of its programs. Data that exists needs the major version that wrote it."""
    for folder in _postgres_folders():
        version = _version(folder / "postgres")[0]
        if (folder / "initdb").exists() and (version == major if major else version >= OLDEST_POSTGRES):
            return folder
    return fetch(f"postgresql={major or POSTGRES_VERSION}")


def redis() -> Path:
    found = shutil.which("valkey-server") or shutil.which("redis-server")
    if found and _version(Path(found)) >= OLDEST_REDIS:
        return Path(found)
    return fetch("valkey-server") / "valkey-server"


def bubblewrap() -> str | None:
    if sys.platform != "linux":
        return None
    if (found := shutil.which("bwrap")) and _version(Path(found)) >= OLDEST_BUBBLEWRAP:
        return found
    return str(fetch("bubblewrap") / "bwrap")


def place_for(name: str) -> Path:
    """A folder in this user's cache."""
    # Root runs PostgreSQL as another user, who must be able to read it.
    default = "/var/cache/kimo" if os.geteuid() == 0 else platformdirs.user_cache_path("kimo")
    cache = Path(config.text("KIMO_CACHE") or default).expanduser().resolve()
    return cache / re.sub(r"\W+", "-", name)


def fetch(*specs: str) -> Path:
    """Install packages once for this user, and return the folder of their programs."""
    prefix = place_for("-".join(specs))
    if (prefix / "complete").exists():  # Whoever holds the lock may be minutes from the end of a download.
        return prefix / "bin"
    cache = prefix.parent
    umask = os.umask(0o022)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / "complete").exists():
                print(f"Fetching {', '.join(specs)} from conda-forge into {prefix}, once.", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                # In a process of its own, which takes its threads and its memory away with it.
                subprocess.run([sys.executable, "-m", __name__, cache, prefix, *specs], check=True)
                (prefix / "complete").touch()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else "see above"
        raise SystemExit(
            f"Could not fetch {', '.join(specs)} ({cause}). Install it, and start again."
        ) from None
    finally:
        os.umask(umask)
    return prefix / "bin"


async def _install(cache: str, prefix: str, *specs: str) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=Path(cache, "index"))
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=machine)
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"Downloading {len(records)} packages, {megabytes:.0f} MB.", file=sys.stderr)
    await rattler.install(records, prefix, cache_dir=Path(cache, "packages"), show_progress=True)


def _postgres_folders() -> Iterator[Path]:
    on_path = shutil.which("postgres")
    places = [path for pattern in POSTGRES_PLACES for path in sorted(glob(pattern), reverse=True)]  # noqa: PTH207
    for folder in ([Path(on_path).resolve().parent] if on_path else []) + list(map(Path, places)):
        if os.geteuid() != 0 or all(part.stat().st_mode & 0o001 for part in (folder, *folder.parents)):
            yield folder


def _version(program: Path) -> tuple[int, ...]:
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return (0,)
    return tuple(map(int, re.findall(r"\d+", banner)[:2])) or (0,)


if __name__ == "__main__":
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except Exception as failure:
        print(failure, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # The library's threads can crash an interpreter that is shutting down.
