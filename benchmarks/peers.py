"""Installs the products that Kimo is compared with, once each, into Kimo's cache."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.figures import Skipped, program
from kimo.stack import programs

HUB = ("jupyterhub==6.1.1", "jupyterhub-kubespawner==7.1.0")
PROXY = "configurable-http-proxy@5.3.0"


def jupyterhub() -> Path:
    def steps(prefix: Path) -> list[list[Any]]:
        return [[sys.executable, "-m", "venv", prefix], [prefix / "bin/pip", "install", "--quiet", *HUB]]

    return _installed(" ".join(HUB), steps) / "bin/jupyterhub"


def configurable_http_proxy() -> Path:
    def steps(prefix: Path) -> list[list[Any]]:
        quietly = ("--silent", "--ignore-scripts", "--no-audit", "--no-fund")
        return [[program("npm"), "install", *quietly, f"--prefix={prefix}", PROXY]]

    program("node")
    return _installed(PROXY, steps) / "node_modules/.bin/configurable-http-proxy"


def _installed(name: str, steps: Callable[[Path], list[list[Any]]]) -> Path:
    prefix = programs.cache_path(name)
    if not (prefix / "complete").exists():
        print(f"Installing {name} into {prefix}, once.", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            prefix.mkdir(parents=True)
            for command in steps(prefix):
                subprocess.run(command, check=True, stdout=sys.stderr)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Skipped(f"{name} could not be installed: {error}") from None
        (prefix / "complete").touch()
    return prefix
