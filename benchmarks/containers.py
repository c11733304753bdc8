"""Times a cold local sandbox against the same container started by hand, and measures 100 idle ones."""

import io
import json
import subprocess
import tarfile
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.figures import Skipped, compare, program, row, spread
from kimo.stack import programs
from tests.support.registry import Registry, busybox_layer
from tests.support.stack import Stack
from tests.support.waiting import eventually

ROUNDS = 21
IDLE_SANDBOXES, AT_ONCE = 100, 10
BY_HAND = r"""mount -t tmpfs none /sys/fs/cgroup
mkdir upper work rootfs
mount -t overlay overlay -o userxattr,lowerdir=../layer,upperdir=upper,workdir=work rootfs
crun() { "$CRUN" --root=/sys/fs/cgroup/crun --cgroup-manager=disabled "$@"; }
trap 'crun delete --force trial; kill "$(cat pasta.pid)"' EXIT
crun create --pid-file=pid trial
"$PASTA" --quiet --runas=0:0 --config-net --no-map-gw -t none -u none -T none -U none --netns-only \
    --pid=pasta.pid --netns="/proc/$(cat pid)/ns/net" >/dev/null 2>pasta.log
crun start trial
read -r _ || true
"""


def run(folder: Path) -> None:
    program("docker-registry"), program("busybox")
    (folder / "registry").mkdir()
    with (
        Registry(folder / "registry", is_private=False) as registry,
        Stack(folder, KIMO_SOURCE_REGISTRIES=registry.host) as stack,
    ):
        if "NONE" in stack.summary["Isolation"] or "no way out" in stack.summary["Isolation"]:
            raise Skipped(stack.summary["Isolation"])
        stack.api.delete(f"environments/{stack.api.all('environments')[0]['id']}")
        template = stack.api.version(image=registry.image, egress=True).becomes("ready", 120)["name"]
        _measure_cold_starts(stack, template, folder)
        _measure_idle(stack)


def _measure_cold_starts(stack: Stack, template: str, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(busybox_layer())) as layer:
        layer.extraction_filter = lambda member, _: member
        layer.extractall(folder / "layer")
    ours, by_hand, until_running = [], [], []
    for number in range(ROUNDS):
        eventually(lambda: not stack.api.all("pods", helpers=True))
        time.sleep(0.5)
        by_hand.append(_start_by_hand(folder / str(number)))
        time.sleep(0.5)
        began = time.perf_counter()
        session = stack.api.session(template=template)
        if session.output("echo hi") != "hi\n":
            raise SystemExit("A command's output was wrong.")
        ours.append((time.perf_counter() - began) * 1000)
        created, *_, running = (datetime.fromisoformat(change["at"]) for change in session.trace())
        until_running.append((running - created).total_seconds() * 1000)
        session.delete()
    compare("A cold sandbox's first output", ours, "By hand", by_hand, "≤ 2")
    row("Of that, until it is `running`", spread(until_running))


def _start_by_hand(bundle: Path) -> float:
    """Return the milliseconds until the first output of a container that has an overlay and pasta."""
    crun, pasta, _ = programs.container_tools()
    bundle.mkdir()
    subprocess.run([crun, "spec"], cwd=bundle, check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": ["/bin/sh", "-c", "echo hi"]}
    config["root"]["readonly"] = False
    config["mounts"] = [each for each in config["mounts"] if each["destination"] in ("/proc", "/dev", "/sys")]
    (bundle / "config.json").write_text(json.dumps(config))
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", BY_HAND]
    env, pipe = {"CRUN": crun, "PASTA": pasta, "PATH": "/usr/bin:/bin"}, subprocess.PIPE
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=bundle, env=env, stdin=pipe, stdout=pipe) as shell:
        assert shell.stdout
        if shell.stdout.readline() != b"hi\n":
            raise SystemExit(
                f"A container started by hand gave no output. {(bundle / 'pasta.log').read_text()}"
            )
        return (time.perf_counter() - began) * 1000


def _measure_idle(stack: Stack) -> None:
    """Report the memory and CPU that idle sandboxes of `base`, which has egress, add to the node."""
    eventually(lambda: not stack.api.all("pods", helpers=True))
    before = _memory_by_program(stack.process("node"))
    for _ in range(IDLE_SANDBOXES // AT_ONCE):
        for session in [stack.api.session(template="base") for _ in range(AT_ONCE)]:
            session.output("true")
    time.sleep(5)
    growth = _memory_by_program(node := stack.process("node")) - before
    each = {name: size / IDLE_SANDBOXES / 2**20 for name, size in growth.most_common()}
    row(f"Each of {IDLE_SANDBOXES} idle sandboxes (PSS)", f"{sum(each.values()):.1f} MiB", target="≤ 30 MiB")
    row("By process", ", ".join(f"{name} {size:.1f}" for name, size in each.items() if size >= 0.05))
    spent = sum(node.cpu_times()[:4])
    time.sleep(20)
    row("The node's share of a core, for all of them", f"{(sum(node.cpu_times()[:4]) - spent) / 20:.1%}")


def _memory_by_program(node: psutil.Process) -> Counter[str]:
    sizes = Counter({"node": node.memory_full_info().pss})
    for process in node.children(recursive=True):
        name = "relay" if "helper.main" in " ".join(process.cmdline()) else process.name().partition(".")[0]
        if name != "du":
            sizes[name.replace("passt", "pasta")] += process.memory_full_info().pss
    return sizes
