"""Builds the guest bundle: this program, with the running interpreter and its loader and libraries.

It runs in a helper pod, so the bundle suits the nodes' processors and needs nothing of a workload's image.
"""

import importlib.util
import marshal
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import resident

# The guest's command line has no word that a `pkill -f` is likely to look for, such as "python".
LOADER = "kimo-guest"
INTERPRETER = "interpreter"
KEPT_BUNDLES = 3
# The code interpreter keeps its packages beside the bundles, in a folder whose name begins with this.
SHARED_PACKAGES = "packages-"
# Modules that the guest imports lazily, and that must be packed all the same.
LATE_IMPORTS = ("ctypes", "encodings.ascii", "encodings.latin_1", "encodings.utf_8")


def start_command(bundle: str, statement: str = "resident.stay()") -> list[str]:
    """Return the argv that runs `statement` with the bundle's interpreter. The default starts the guest."""
    code = f"from kimo_guest import resident; {statement}"
    loader = [f"{bundle}/{LOADER}", "--library-path", f"{bundle}/lib"]
    return [*loader, f"{bundle}/{INTERPRETER}", "-I", "-S", "-X", "utf8", "-c", code]


def main(bundle: Path) -> None:
    """Build and test the bundle unless it exists, rename it into place, and delete all but the newest few."""
    if bundle.exists():
        return
    bundle.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=bundle.parent))
    try:
        binaries = _copy_modules(draft / "lib")
        if sys.platform == "linux":
            _copy_interpreter(draft, binaries)
        else:  # There are no sandboxes, so the "loader" can be a script that runs this machine's Python.
            python = shlex.quote(sys.executable)
            (draft / LOADER).write_text(f'#!/bin/sh\ncd "$2" && shift 4 && exec {python} -E "$@"\n')
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755)
        subprocess.run(start_command(str(draft), "pass"), check=True)
        draft.rename(bundle)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    bundles = (each for each in bundle.parent.iterdir() if not each.name.startswith(SHARED_PACKAGES))
    for old in sorted(bundles, key=os.path.getmtime)[:-KEPT_BUNDLES]:
        shutil.rmtree(old, ignore_errors=True)


def _copy_modules(lib: Path) -> list[str]:
    """Import the guest, copy every loaded module into `lib`, and return the paths of the C extensions."""
    for name in (resident.__name__, *LATE_IMPORTS):
        importlib.import_module(name)
    binaries = []
    for module in list(sys.modules.values()):
        if not ((spec := getattr(module, "__spec__", None)) and spec.has_location):
            continue
        destination = lib.joinpath(*spec.name.split("."))
        if spec.submodule_search_locations:
            destination /= "__init__"
        destination.parent.mkdir(parents=True, exist_ok=True)
        if code := spec.loader.get_code(spec.name):
            pyc_header = importlib.util.MAGIC_NUMBER + bytes(12)
            destination.with_suffix(".pyc").write_bytes(pyc_header + marshal.dumps(code))
        else:
            shutil.copy(spec.origin, destination.with_suffix(".so"))
            binaries.append(spec.origin)
    return binaries


def _copy_interpreter(bundle: Path, binaries: list[str]) -> None:
    """Copy this Python into the bundle, with the loader and libraries that it and `binaries` link to."""
    interpreter = os.path.realpath(sys.executable)
    shutil.copy(interpreter, bundle / INTERPRETER)
    (bundle / f"{INTERPRETER}._pth").write_text("lib\n")
    for binary in (interpreter, *binaries):
        ldd_output = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
        for name, path in re.findall(r"^\s*(?:(\S+) => )?(/.*) \(0x", ldd_output, re.M):
            is_loader = not name or name.startswith("/")
            if not (target := bundle / LOADER if is_loader else bundle / "lib" / name).exists():
                shutil.copy(path, target)
