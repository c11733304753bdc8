"""Opening what `kimo deploy` is given: a folder, a file or a git URL."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kimo.cli.errors import CliError
from kimo.core.app_files.apps import AppSource

GIT_URL = re.compile(r"(https?|ssh|git|file)://.+|[\w.-]+@[\w.-]+:.+")


@contextmanager
def open_source(source: str) -> Iterator[AppSource]:
    """Yield a local folder or file, or a temporary clone of a git URL, which can end in #branch or #tag."""
    if not GIT_URL.fullmatch(source):
        if not (path := Path(source)).exists():
            raise CliError(f"{source} is neither a folder nor a git URL.")
        yield AppSource(path, (path if path.is_dir() else path.parent).resolve().name)
        return
    url, _, branch = source.partition("#")
    options = ["--quiet", "--depth=1", "--recurse-submodules", *([f"--branch={branch}"] if branch else [])]
    with tempfile.TemporaryDirectory(prefix="kimo-") as folder:
        if subprocess.run(["git", "clone", *options, "--", url, folder], stdout=2).returncode:
            raise CliError("git could not clone the repository.")
        # .git has the URL with any password, and the repository could name .git among the files to send.
        shutil.rmtree(git_folder := Path(folder, ".git"))
        git_folder.mkdir()  # The search for .gitignore files stops at this marker.
        name = re.split(r"[/:]", url.rstrip("/"))[-1].removesuffix(".git")
        yield AppSource(Path(folder), name, container="repository")
