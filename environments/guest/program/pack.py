"""Makes the kit: this program with the interpreter that runs it now, its loader and its libraries.

It runs in a helper pod, so the kit suits the nodes' processors and needs nothing of a workload's image.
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
KEPT_KITS = 3
# What is imported only when it is needed.
LATE_IMPORTS = ("ctypes", "encodings.ascii", "encodings.latin_1", "encodings.utf_8")


def command(kit: str, statement: str = "resident.stay()") -> list[str]:
    code = f"from kimo_guest import resident; {statement}"
    loader = [f"{kit}/{LOADER}", "--library-path", f"{kit}/lib"]
    return [*loader, f"{kit}/{INTERPRETER}", "-I", "-S", "-X", "utf8", "-c", code]


def main(kit: Path) -> None:
    """It appears whole, by a rename."""
    if kit.exists():
        return
    kit.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=kit.parent))
    try:
        binaries = _copy_modules(draft / "lib")
        (_copy_interpreter if sys.platform == "linux" else _borrow_interpreter)(draft, binaries)
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755)
        subprocess.run(command(str(draft), "pass"), check=True)
        draft.rename(kit)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for old in sorted(kit.parent.iterdir(), key=os.path.getmtime)[:-KEPT_KITS]:
        shutil.rmtree(old, ignore_errors=True)


def _copy_modules(lib: Path) -> list[str]:
    """All that has been imported, which includes what the guest needs. Returns those that are binary."""
    for name in (resident.__name__, *LATE_IMPORTS):
        importlib.import_module(name)
    binaries = []
    for module in list(sys.modules.values()):
        if not ((spec := getattr(module, "__spec__", None)) and spec.has_location):
            continue
        place = lib.joinpath(
            *spec.name.split("."), *(["__init__"] if spec.submodule_search_locations else [])
        )
        place.parent.mkdir(parents=True, exist_ok=True)
        if code := spec.loader.get_code(spec.name):
            place.with_suffix(".pyc").write_bytes(
                importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code)
            )
        else:
            shutil.copy(spec.origin, place.with_suffix(".so"))
            binaries.append(spec.origin)
    return binaries


def _copy_interpreter(kit: Path, binaries: list[str]) -> None:
    interpreter = os.path.realpath(sys.executable)
    shutil.copy(interpreter, kit / INTERPRETER)
    (kit / f"{INTERPRETER}._pth").write_text("lib\n")
    for binary in (interpreter, *binaries):
        needs = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
        for name, path in re.findall(r"^\s*(?:(\S+) => )?(/.*) \(0x", needs, re.M):
            is_loader = not name or name.startswith("/")
            if not (target := kit / LOADER if is_loader else kit / "lib" / name).exists():
                shutil.copy(path, target)


def _borrow_interpreter(kit: Path, binaries: list[str]) -> None:
    """Without Linux there are no sandboxes, so the machine's own will do."""
    python = shlex.quote(sys.executable)
    (kit / LOADER).write_text(f'#!/bin/sh\ncd "$2" && shift 4 && exec {python} -E "$@"\n')
