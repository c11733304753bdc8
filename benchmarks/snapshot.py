"""Times a snapshot and a restore of 1 GiB of mixed files, against restic on the same folder."""

import os
import random
import shutil
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.figures import compare, program, row, spread
from tests.support.api import Session, Snapshot
from tests.support.stack import Stack

ROUNDS = 3
MIB = 2**20
CHECKSUM = "find . -type f -print0 | sort -z | xargs -0 cat | cksum"


def run(folder: Path) -> None:
    program("restic")
    times: dict[str, list[float]] = {}
    with Stack(folder, KIMO_TIERS="1:2048:4096") as stack:
        stack.api.delete(f"environments/{stack.api.all('environments')[0]['id']}")
        session = stack.session()
        (workspace,) = stack.home.path.glob(f"store/*/sessions/v1/{session.id}")
        _fill(workspace)
        checksum = session.output(CHECKSUM)

        def timed(label: str, work: Callable[[], Any]) -> Any:
            os.sync()
            began = time.perf_counter()
            result = work()
            times.setdefault(label, []).append(time.perf_counter() - began)
            return result

        with _peak_memory(stack) as peaks:
            for round in range(ROUNDS):
                snapshot = timed("snapshot", lambda: _snapshot(session))
                times.setdefault("frozen", []).append(snapshot["frozen_ms"] / 1000)
                fork = timed("restore", lambda of=snapshot: _fork(of))
                if fork.output(CHECKSUM) != checksum:
                    raise SystemExit("The files came back changed.")
                fork.delete()
                fork.becomes("stopped")
                restic_bytes = _restic(folder, workspace, timed)
                if round < ROUNDS - 1:
                    snapshot.delete()
                    snapshot.becomes("deleted")
        _report(times, peaks)
        size, stored = snapshot["size_bytes"], snapshot["billed_bytes"]
        figures = f"{stored / MIB:.0f} MiB", f"restic: {restic_bytes / MIB:.0f} MiB"
        row(f"Stored, of {snapshot['entries']:,} entries", *figures, f"{stored / restic_bytes:.2f}")
        (workspace / "changed.bin").write_bytes(os.urandom(size // 100))
        more = _snapshot(session)["billed_bytes"]
        row("Stored after a change of 1%", f"{more / size:.2%} of the size", target="≤ 3%")


def _fill(workspace: Path) -> None:
    """Write 1 GiB, in thirds: source files, large compressible files, and large random files."""
    rng, library = random.Random(1), Path(sysconfig.get_path("stdlib"))
    lines = [line for path in sorted(library.glob("*.py")) for line in path.read_bytes().splitlines(True)]

    def text(size: int) -> bytes:
        return b"".join(rng.choices(lines, k=size // 30))[:size]

    (workspace / "changed.bin").write_bytes(rng.randbytes(left := 2**30 // 100))
    left, number = 2**30 - left, 0
    for third, make, sizes in [
        (3, text, (200, 40_000)),
        (2, text, (MIB, 30 * MIB)),
        (1, rng.randbytes, (MIB, 60 * MIB)),
    ]:
        share = left // third
        while share > 0:
            (path := workspace / f"{third}/{number // 100}/{number}").parent.mkdir(
                parents=True, exist_ok=True
            )
            written = path.write_bytes(make(min(rng.randint(*sizes), share)) or b"\n")
            share, left, number = share - written, left - written, number + 1


def _snapshot(session: Session) -> Snapshot:
    return Snapshot(session.api, session.api.create(f"{session.path}:snapshot?wait=60")).becomes("ready")


def _fork(snapshot: Snapshot) -> Session:
    return Session(snapshot.api, snapshot.api.create("sessions?wait=60", snapshot_id=snapshot.id)).becomes(
        "running"
    )


def _restic(folder: Path, workspace: Path, timed: Callable[[str, Callable[[], Any]], Any]) -> int:
    """Time a backup and a restore with restic, and return the size of its repository in bytes."""
    place = folder / "restic"

    def restic(*arguments: Any) -> None:
        command = [
            "restic",
            "--quiet",
            f"--repo={place}/repository",
            f"--cache-dir={place}/cache",
            *arguments,
        ]
        subprocess.run(command, env=os.environ | {"RESTIC_PASSWORD": "x"}, check=True, capture_output=True)

    restic("init")
    timed("restic snapshot", lambda: restic("backup", workspace))
    timed("restic restore", lambda: restic("restore", "latest", f"--target={place}/copy"))
    size = sum(path.stat().st_size for path in (place / "repository").rglob("*") if path.is_file())
    shutil.rmtree(place)
    return size


@contextmanager
def _peak_memory(stack: Stack) -> Iterator[dict[str, float]]:
    """Yield a dict that tracks the peak resident MiB of the porter, and of any guest process in a pod."""
    peaks, done, porter, node = (
        {"porter": 0.0, "in the pod": 0.0},
        threading.Event(),
        *map(stack.process, ("porter", "node")),
    )

    def watch() -> None:
        while not done.wait(0.2):
            for process in (porter, *node.children(recursive=True)):
                with suppress(psutil.Error):
                    if process == porter or "kimo_guest" in " ".join(process.cmdline()):
                        name = "porter" if process == porter else "in the pod"
                        peaks[name] = max(peaks[name], process.memory_info().rss / MIB)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def _report(times: dict[str, list[float]], peaks: dict[str, float]) -> None:
    for work in ("snapshot", "restore"):
        compare(f"A {work} of 1 GiB", times[work], "restic", times[f"restic {work}"], "≤ 1.5", "s")
    row("The guest is frozen for", spread(times["frozen"], "s"))
    sizes = " and ".join(f"{mib:.0f} MiB" for mib in peaks.values())
    row("Most RSS, of the porter and in the pod", sizes, target="< 300 MiB")
