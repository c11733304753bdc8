"""Finds the Jupyter kernel for a language, and installs in the pod what the image lacks for it."""

from __future__ import annotations

import fcntl
import importlib
import importlib.util
import os
import shutil
import site
import sys
from pathlib import Path
from typing import Any

from . import frames, install
from .kernels import Kernel

DENO_LANGUAGES = ("javascript", "typescript")
PROGRAM = Path(__file__).parent
HOME = PROGRAM.parent.parent
# These would otherwise be in $HOME, and so in every snapshot.
CACHE_FOLDERS = {"MPLCONFIGDIR": "matplotlib", "IPYTHONDIR": "ipython", "DENO_DIR": "deno"}
RUN_IPYTHON = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; "
    "from kimo_interpreter import ipython; ipython.main()"
)

# The folders of packages that this process has added to its path, and that a Python kernel adds too.
_added_folders: list[str] = []


def start_jupyter_kernel(language: str, cwd: str, packages: list[str]) -> Kernel:
    """Start and return a kernel. Raises KernelError if the language has none, or it does not start.

    `packages` are those that the template shares with others. They are installed here if it has not got them.
    """
    if packages and not any(Path(each).parent.name == install.FOLDER for each in sys.path):
        if shared := install.find_usable(Path(os.environ.get("KIMO_GUEST", "/"), install.FOLDER)):
            _add_folder(shared)  # A session's own PYTHONPATH has replaced the template's.
        else:
            _install("template", packages)
    if not all(map(importlib.util.find_spec, ("ipykernel", "jupyter_client"))):
        _install("ipykernel", ["ipykernel<8"])
    for variable, folder in CACHE_FOLDERS.items():
        os.environ.setdefault(variable, str(HOME / folder))
    os.environ.setdefault("NO_COLOR", "1")
    from .jupyter import JupyterKernel

    return JupyterKernel(_find_spec(language), language, cwd)


def _find_spec(language: str) -> Any:
    """Return the kernel spec for the language: Kimo's for Python, else the image's own, else Deno's."""
    from jupyter_client.kernelspec import KernelSpec, KernelSpecManager

    if language == "python":
        folders = os.pathsep.join(_added_folders)
        command = [sys.executable, "-c", RUN_IPYTHON, str(PROGRAM.parent), folders, "{connection_file}"]
        return KernelSpec(argv=command)
    specs = KernelSpecManager()
    for name, found in specs.get_all_specs().items():
        if language in (name, found["spec"]["language"].lower()):
            return specs.get_kernel_spec(name)
    if language not in DENO_LANGUAGES:
        raise frames.KernelError(
            frames.UNAVAILABLE,
            f"The image has no Jupyter kernel for {language}. Install one, so that `jupyter kernelspec list` "
            "shows it, or use python, bash, javascript or typescript.",
        )
    if not _find_deno():
        _install("deno", ["deno<3"])
    command = [_find_deno() or "deno", "jupyter", "--kernel", "--conn", "{connection_file}"]
    return KernelSpec(argv=command, env={"DENO_NO_UPDATE_CHECK": "1"}, interrupt_mode="message")


def _find_deno() -> str | None:
    folders = [os.environ.get("PATH", ""), *(f"{each}/bin" for each in sys.path if each)]
    return shutil.which("deno", path=os.pathsep.join(folders))


def _install(name: str, requirements: list[str]) -> None:
    """Install the packages outside the workspace, once for all contexts, and add them to the path."""
    folder = HOME / f"packages-{name}"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            install.install(folder, ["--retries=1", "--timeout=15", *requirements])
        except install.InstallFailed as error:
            raise frames.KernelError(
                frames.UNAVAILABLE,
                f"Code needs packages that the image lacks and that pip could not install ({error}). Give "
                f"the template egress, or add this to its image: pip install {install.quote(requirements)}",
            ) from None
    _add_folder(folder)


def _add_folder(folder: Path) -> None:
    _added_folders.append(str(folder))
    site.addsitedir(str(folder))
    importlib.invalidate_caches()
