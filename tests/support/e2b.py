"""Points the E2B SDK at a running Kimo, and installs its other releases."""

import fcntl
import shutil
import subprocess
import sys
from datetime import UTC, datetime

from kimo.stack import programs
from tests.support.api import Session
from tests.support.needs import need


def sdk_variables(stack, key):
    """Return the variables that the guide tells a user to set."""
    urls = {"E2B_API_URL": f"{stack.origin}/e2b", "E2B_SANDBOX_URL": f"{stack.origin}/e2b/sandbox"}
    urls["E2B_VOLUME_API_URL"] = urls["E2B_API_URL"]
    return urls | {"E2B_API_KEY": key, "E2B_DOMAIN": "e2b.localhost", "NO_PROXY": "localhost"}


def session_of(api, sandbox):
    return Session(api, {"id": sandbox.sandbox_id})


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def request_port(stack, sandbox, port, path="/", **options):
    return stack.request(f"http://{sandbox.get_host(port)}", path, **options)


def install_from_pypi(*requirements):
    """Return a folder for PYTHONPATH that has these packages."""
    uv = shutil.which("uv")
    pip = (
        [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
    )
    name = f"pypi-{sys.implementation.cache_tag}-{'-'.join(requirements)}"
    return _install_once(name, [*pip, "--quiet", *requirements, "--target"])


def install_from_npm(*requirements):
    """Return a folder whose node_modules has these packages."""
    need(shutil.which("npm"), "The JavaScript SDK needs npm")
    command = ["npm", "install", "--silent", "--no-audit", "--no-fund", *requirements, "--prefix"]
    return _install_once("npm-" + "-".join(requirements), command)


def _install_once(name, command):
    """Run the command with a folder in Kimo's cache as its last argument, unless that has been done."""
    folder = programs.cache_path(name)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            subprocess.run([*command, folder], check=True)
            (folder / "complete").touch()
    return folder
