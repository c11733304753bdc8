"""Unpacks the program in the pod, and hands it the request. It is run from its source, without a file."""

from __future__ import annotations

import hashlib
import importlib
import os
import stat
import sys
from typing import Any


def main(request: dict[str, Any]) -> None:
    """Write the request's `sources` to this user's private folder unless they are there, and run them."""
    # Pods that are plain processes share /tmp. The dot keeps the folder from `rm -r /tmp/*`.
    pod = hashlib.sha256(os.environb.get(b"WORKSPACE", b"")).hexdigest()[:8]
    home = f"/tmp/.kimo-{os.geteuid()}-{pod}"
    os.makedirs(home, 0o700, exist_ok=True)
    found = os.lstat(home)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        sys.exit(f"{home} is not this user's private folder. Remove it.")
    package, sources = f"{home}/{request['version']}/kimo_interpreter", request.pop("sources")
    os.makedirs(package, exist_ok=True)
    for name, source in sources.items():
        if not os.path.exists(path := f"{package}/{name}"):
            with open(draft := f"{path}.{os.getpid()}", "wb") as file:
                file.write(source.encode())
            os.rename(draft, path)
    sys.path.insert(0, os.path.dirname(package))
    sys.exit(importlib.import_module("kimo_interpreter.client").main(home, request))
