"""Finds PostgreSQL, Redis and the container tools on the machine, or fetches them from conda-forge."""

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
MIN_POSTGRES = 14
POSTGRES_GLOBS = ("/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql*/bin")
MIN_REDIS = (6, 2)
MIN_CRUN, MIN_PASTA, MIN_SKOPEO = (1, 21), (2025, 5), (1, 14)
CONTAINER_PACKAGES = ("crun=1", "passt", "skopeo=1")
BUILTIN_IMAGE_PACKAGES = ("python=3.13", "pip", "nodejs=24", "git")
BUILTIN_IMAGE_PREFIX = "/opt/kimo"


def postgres(major: int | None) -> Path:
    """Return the folder of PostgreSQL's programs, fetching them if the machine has none that fit.

    `major` is the version that existing data needs, or None for a new database.
    """
    for folder in _postgres_folders():
        version = _version(folder / "postgres")[0]
        if (folder / "initdb").exists() and (version == major if major else version >= MIN_POSTGRES):
            return folder
    return fetch(f"postgresql={major or POSTGRES_VERSION}")


def redis() -> Path:
    """Return the path of a recent enough Valkey or Redis server, fetching one if the machine has none."""
    found = shutil.which("valkey-server") or shutil.which("redis-server")
    if found and _version(Path(found)) >= MIN_REDIS:
        return Path(found)
    return fetch("valkey-server") / "valkey-server"


def container_tools() -> tuple[str, str, str]:
    """Return the paths of crun, pasta and skopeo: the machine's own where they are recent enough."""

    def find(name: str, min_version: tuple[int, ...]) -> str:
        found = shutil.which(name)
        return (
            found
            if found and _version(Path(found)) >= min_version
            else str(fetch(*CONTAINER_PACKAGES) / name)
        )

    return find("crun", MIN_CRUN), find("pasta", MIN_PASTA), find("skopeo", MIN_SKOPEO)


def builtin_image_tools() -> Path:
    """Return the conda prefix with the programs of the local runtime's built-in image."""
    return fetch(*BUILTIN_IMAGE_PACKAGES, used_at=BUILTIN_IMAGE_PREFIX).parent


def add_fetched_tools_to_path() -> None:
    """Let this process find the fetched skopeo, after any of the machine's own."""
    tools = cache_path("-".join(CONTAINER_PACKAGES)) / "bin"
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{tools}"


def cache_folder() -> Path:
    """Return the folder that this user's fetched programs are kept in."""
    # Root runs PostgreSQL as another user, who must be able to read it.
    default = "/var/cache/kimo" if os.geteuid() == 0 else platformdirs.user_cache_path("kimo")
    return Path(config.text("KIMO_CACHE") or default).expanduser().resolve()


def cache_path(name: str) -> Path:
    """Return the path in this user's cache for the named set of packages."""
    return cache_folder() / re.sub(r"\W+", "-", name)


def fetch(*specs: str, used_at: str = "") -> Path:
    """Install packages once for this user, and return the folder of their programs.

    With `used_at`, they are made to work where a container has that folder mounted, and not on the machine.
    """
    prefix = cache_path("-".join(specs) + used_at)
    if (prefix / "complete").exists():  # Before the lock, which another download may hold for minutes.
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
                subprocess.run([sys.executable, "-m", __name__, cache, prefix, used_at, *specs], check=True)
                if used_at:
                    _compile_python(prefix)
                (prefix / "complete").touch()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else "see above"
        sys.exit(f"Could not fetch {', '.join(specs)} ({cause}). Install it, and start again.")
    finally:
        os.umask(umask)
    return prefix / "bin"


def _compile_python(prefix: Path) -> None:
    """Compile the prefix's Python library, if it has one. Mounted read-only, it would do so at each start."""
    if (python := prefix / "bin/python3").exists():
        options = ["-I", "-m", "compileall", "-qq", "-f", "-j0", "--invalidation-mode=unchecked-hash"]
        subprocess.run([python, *options, *prefix.glob("lib/python3.??")], check=True)


async def _install(cache: str, prefix: str, used_at: str, *specs: str) -> None:
    """Solve the specs against conda-forge, and install the packages into the prefix."""
    import rattler

    gateway = rattler.Gateway(cache_dir=Path(cache, "index"))
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=machine)
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"Downloading {len(records)} packages, {megabytes:.0f} MB.", file=sys.stderr)
    await rattler.install(
        records,
        prefix,
        cache_dir=Path(cache, "packages"),
        show_progress=True,
        alternative_target_prefix=used_at or None,
    )


def _postgres_folders() -> Iterator[Path]:
    """Yield the folders that may hold PostgreSQL. For root, only those that other users can enter."""
    on_path = shutil.which("postgres")
    places = [path for pattern in POSTGRES_GLOBS for path in sorted(glob(pattern), reverse=True)]  # noqa: PTH207
    for folder in ([Path(on_path).resolve().parent] if on_path else []) + list(map(Path, places)):
        if os.geteuid() != 0 or all(part.stat().st_mode & 0o001 for part in (folder, *folder.parents)):
            yield folder


def _version(program: Path) -> tuple[int, ...]:
    """Return the first two numbers that `program --version` prints, or (0,) if there are none."""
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
