"""The embedded PostgreSQL and Redis. Both listen on Unix sockets only, which no pod can reach."""

import locale
import os
import pwd
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import psycopg

from kimo.stack import programs
from kimo.stack.home import Home
from kimo.stack.supervisor import SupervisedService, Supervisor

START_TIMEOUT_S = 120


def start_redis(supervisor: Supervisor, home: Home) -> None:
    options = {
        "port": 0,
        "unixsocket": home.redis_socket,
        "unixsocketperm": 600,
        "notify-keyspace-events": "Ex",
        "save": "",  # PostgreSQL holds every fact that matters.
        "dir": home.folder("logs"),
        "logfile": "redis.log",
    }
    arguments = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    supervisor.start(SupervisedService("Redis", [programs.redis(), *arguments]))


def start_postgres(supervisor: Supervisor, home: Home) -> None:
    """Start PostgreSQL, initializing it on first use, and wait until it is up. Exits on a timeout."""
    data, version_file = home.path / "postgres", home.path / "postgres/PG_VERSION"
    folder = programs.postgres(int(version_file.read_text()) if data.exists() else None)
    if not data.exists():
        _initialize(supervisor, folder, data)
    (data_path, sockets_path), options = _prepare_folders(data, home.postgres_sockets)
    settings = {"listen_addresses": "", "unix_socket_directories": sockets_path, "shared_buffers": "32MB"}
    settings |= {"jit": "off", "log_checkpoints": "off", "log_min_error_statement": "panic"}
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    command = [folder / "postgres", "-D", data_path, *arguments]
    log = home.folder("logs") / "postgres.log"
    options["stderr"] = log.open("wb")
    supervisor.start(
        SupervisedService("PostgreSQL", command, signal.SIGINT, options, lambda: _clear_locks(data, home))
    )
    if not supervisor.wait_until(lambda: _create_database(home), START_TIMEOUT_S):
        raise SystemExit(f"PostgreSQL did not start. See {log}.")


def _initialize(supervisor: Supervisor, folder: Path, data: Path) -> None:
    """Run initdb in a temporary folder and rename that to `data`, so that no half-made database is left."""
    print("Making a new database.", file=sys.stderr)
    draft = data.with_suffix(".part")
    shutil.rmtree(draft, ignore_errors=True)
    (path,), options = _prepare_folders(draft)
    # Plain C comes last, since it knows letter case for ASCII alone.
    language = next(name for name in ("C.UTF-8", "en_US.UTF-8", "C") if _has_locale(name))
    arguments = ["-D", path, "-U", "kimo", "--auth=trust", "-E", "UTF8", f"--locale={language}"]
    supervisor.run_once(SupervisedService("initdb", [folder / "initdb", *arguments], options=options))
    draft.rename(data)


def _has_locale(name: str) -> bool:
    """Try to set this process's LC_CTYPE to the locale, and return whether that worked."""
    try:
        return bool(locale.setlocale(locale.LC_CTYPE, name))
    except locale.Error:
        return False


def _prepare_folders(*folders: Path) -> tuple[list[str], dict[str, Any]]:
    """Create the folders, and return the paths and Popen options with which PostgreSQL can use them.

    PostgreSQL refuses to run as root, so root gives the folders to `postgres` or `nobody` and runs it so.
    """
    options: dict[str, Any] = {"cwd": "/", "env": {"PATH": os.defpath}}
    for folder in folders:
        folder.mkdir(mode=0o700, exist_ok=True)
    if os.geteuid() != 0:
        return list(map(str, folders)), options
    user = next(user for name in ("postgres", "nobody") for user in pwd.getpwall() if user.pw_name == name)
    for folder in folders:
        if folder.stat().st_uid != user.pw_uid:
            for path in (folder, *folder.rglob("*")):
                os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)
    # An open descriptor lets that user reach a folder whose parents only root may enter.
    descriptors = [os.open(folder, os.O_RDONLY) for folder in folders]
    options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "pass_fds": descriptors}
    return [f"/proc/self/fd/{descriptor}" for descriptor in descriptors], options


def _clear_locks(data: Path, home: Home) -> None:
    """Delete PostgreSQL's lock files unless it is running. It would trust a pid that has been reused."""
    if not any(process.info["cwd"] == str(data) for process in psutil.process_iter(["cwd"])):
        for lock in (data / "postmaster.pid", *home.postgres_sockets.glob(".s.*.lock")):
            lock.unlink(missing_ok=True)


def _create_database(home: Home) -> bool:
    """Create the database `kimo` if it is missing. Returns False if the server is not up yet."""
    with (
        suppress(psycopg.OperationalError),
        psycopg.connect(home.database_url, dbname="postgres") as connection,
    ):
        connection.autocommit = True
        if not connection.execute("SELECT FROM pg_database WHERE datname = 'kimo'").rowcount:
            connection.execute("CREATE DATABASE kimo")
        return True
    return False
