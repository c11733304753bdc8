"""The last release, from this repository's history, with the libraries that it was released with."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from kimo.stack import programs
from tests.support.needs import need
from tests.support.waiting import ROOT

COMMIT = "00db04907aa8d229d04c3c94fb658f25fc267fef"


def checkout():
    """Return the release's folder, which is installed once and kept in Kimo's cache."""
    folder = programs.cache_path(f"release-{COMMIT[:7]}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".venv/bin/kimo").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            subprocess.run(["tar", "-xC", folder], input=_archive(), check=True)
            path = (
                f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}"  # That folder may hold uv.
            )
            environ = os.environ | {"PATH": path, "PYTHON": sys._base_executable}
            subprocess.run([folder / "scripts/venv", "requirements.txt"], env=environ, check=True)
    return folder


def _archive():
    def git(*arguments):
        return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)

    need(shutil.which("git"), "It needs git")
    if git("cat-file", "-e", COMMIT).returncode:  # The clone is shallow.
        git("fetch", "origin", COMMIT)
    archive = git("archive", COMMIT)
    need(archive.returncode == 0, f"It needs a clone that has the commit {COMMIT}")
    return archive.stdout
