"""Installs packages with pip: in a helper pod for all sandboxes, or else in the one pod that needs them.

The shared FOLDER has a folder for each version, and the link CURRENT to the newest. A template puts
`CURRENT/SITE_HOOK` on PYTHONPATH. That hook adds the packages at the end of Python's path, so that what a
user installs comes first. This file is also run from its source, so it imports no other part of the program.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = "packages-v1"
CURRENT = "current"
SITE_HOOK = "kimo-site"
KEPT_VERSIONS = 3
# Only the Python that installed the packages gets them, and neither another one nor a virtualenv.
PYTHON_ID = f"{sys.prefix} {sys.implementation.cache_tag}"
SITECUSTOMIZE = """import os, site, sys
if "%s %s" % (sys.prefix, sys.implementation.cache_tag) == {python_id!r}:
    site.addsitedir(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
"""
NEVER_IMPORTED = r"/(tests|benchmarks|debugpy/_vendored)/"


class InstallFailed(Exception):
    pass


def install(folder: Path, arguments: list[str], *, is_shared: bool = False) -> None:
    """Make the folder, with what `pip install` makes of the arguments, unless it exists.

    It appears whole or not at all. Only wheels are taken, so no package's code runs. Raises InstallFailed.
    """
    if folder.exists():
        return
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="draft-") as temporary:
        draft = Path(temporary, "packages")
        options = ["--no-user", "--no-compile", "--no-cache-dir", "--only-binary=:all:", f"--target={draft}"]
        command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", *options]
        pip = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
        if pip.returncode:
            raise InstallFailed(pip.stderr.strip().rpartition("\n")[2][-250:])
        if is_shared:
            _prepare_for_sharing(draft)
        draft.rename(folder)


def install_shared(root: Path, version: str, requirements: Path) -> None:
    """Install a version of the shared packages, make it the current one, and remove the oldest others."""
    os.umask(0o022)
    root.mkdir(exist_ok=True)
    for draft in root.glob("draft-*"):  # Of a helper pod that was killed.
        shutil.rmtree(draft, ignore_errors=True)
    try:
        install(root / version, ["--requirement", str(requirements)], is_shared=True)
    except InstallFailed as error:
        sys.exit(str(error))
    (root / version / SITE_HOOK / version).touch()
    os.utime(root / version)
    (link := root / f"{CURRENT}.part").unlink(missing_ok=True)
    link.symlink_to(version)
    link.rename(root / CURRENT)
    versions = sorted((each for each in root.iterdir() if not each.is_symlink()), key=os.path.getmtime)
    for old in versions[:-KEPT_VERSIONS]:
        shutil.rmtree(old, ignore_errors=True)


def find_usable(root: Path) -> Path | None:
    """Return the folder of the current shared packages, or None if there are none for this Python."""
    hook = root / CURRENT / SITE_HOOK / "sitecustomize.py"
    is_usable = hook.exists() and hook.read_text() == SITECUSTOMIZE.format(python_id=PYTHON_ID)
    return (root / CURRENT).resolve() if is_usable else None


def quote(requirements: list[str]) -> str:
    return " ".join(map(shlex.quote, requirements))


def _prepare_for_sharing(folder: Path) -> None:
    """Add the site hook, and compile the modules. On a read-only mount, each import would do that again."""
    (folder / SITE_HOOK).mkdir()
    (folder / SITE_HOOK / "sitecustomize.py").write_text(SITECUSTOMIZE.format(python_id=PYTHON_ID))
    options = ["-qq", "-j2", "--invalidation-mode=unchecked-hash", "-x", NEVER_IMPORTED]
    subprocess.run([sys.executable, "-I", "-m", "compileall", *options, folder], capture_output=True)
