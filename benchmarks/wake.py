"""Times a wake to the first byte, against a bare pod of the same manifest and against JupyterHub."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks import hub
from benchmarks.figures import Skipped, compare, need_cluster, row
from environments.runtime.kubernetes.status import read_pod
from tests.cluster.cluster import Namespace, TestCluster
from tests.cluster.node.api import Api
from tests.support.stack import Stack
from tests.support.waiting import eventually

APP = {"command": ["python3", "-m", "http.server", "8000"], "files": {}}
ROUNDS = {1: 41, 30: 3}  # JupyterHub pauses at random, so a stable median needs many starts.
PAUSE_S = {1: 0.5, 30: 4}
POLL_S = 0.015
HUB, BARE, EAGER = "JupyterHub", "Bare", "Eager"
TARGETS = {HUB: {1: "≤ 1", 30: "≤ 0.67"}, BARE: {1: "≤ 2", 30: "≤ 1.6"}, EAGER: {}}


def run(folder: Path) -> None:
    need_cluster()
    # With the node's delays off, nothing hides what Kimo adds.
    with TestCluster(folder / "cluster", start_delay_s=0, stop_delay_s=0) as cluster, ExitStack() as servers:
        namespace = cluster.namespace()
        stack = servers.enter_context(Stack(folder, **namespace.settings()))
        stack.api.delete(f"environments/{stack.api.all('environments')[0]['id']}")
        template = stack.api.template(**APP)["name"]
        environments = [stack.environment(template=template) for _ in range(max(ROUNDS))]
        hosts = [httpx.URL(each.becomes("active", 300).url).host for each in environments]
        specs = [pod["spec"] for pod in namespace.get("pods", "-lkimo.dev/role=main")]
        listing_row = _measure_pod_listing(namespace)

        def wake(count: int) -> float:
            return asyncio.run(_time(lambda host: _get("127.0.0.1", stack.port, host), hosts[:count]))

        starters: dict[str, Callable[[int], float]] = {
            EAGER: lambda n: asyncio.run(_time_bare_pods(namespace, specs[:n], waits_for_ready=False)),
            BARE: lambda n: asyncio.run(_time_bare_pods(namespace, specs[:n], waits_for_ready=True)),
            "Kimo": wake,
        }
        try:
            peer = servers.enter_context(hub.running(folder, namespace, specs[0]))
            peer.add_users(users := [f"user{number}" for number in range(max(ROUNDS))])
            starters[HUB] = lambda count: asyncio.run(_time(peer.start, users[:count]))
        except Skipped as reason:
            row(f"{HUB} is skipped", str(reason))

        def clear() -> None:
            for each in stack.api.all("environments", status="active"):
                stack.api.post(f"environments/{each['id']}:suspend")
            namespace.kubectl("delete", "pods", "-lbare", "--wait=false")
            if HUB in starters:
                peer.stop_all()
            # The helper pod that measures workspaces stays for a minute after the last one has stopped.
            eventually(lambda: not namespace.get("pods", "-lkimo.dev/kind!=disk"), 120)

        for count, rounds in ROUNDS.items():
            times = defaultdict(list)
            for _ in range(rounds):
                for name, start in starters.items():
                    clear()
                    time.sleep(PAUSE_S[count])
                    times[name].append(start(count))
            _report(count, times)
        row(*listing_row)


def _measure_pod_listing(namespace: Namespace) -> tuple[str, str]:
    """Return a table row with the size of one pod in a list, and the CPU time to parse it."""
    listing = namespace.kubectl("get", f"--raw=/api/v1/namespaces/{namespace.name}/pods")
    began = time.process_time()
    count = len([read_pod(item) for item in json.loads(listing)["items"]])
    took_ms = (time.process_time() - began) * 1000
    return (
        "A pod in a list, and reading it",
        f"{len(listing) / count / 1000:.1f} kB, {took_ms / count:.2f} ms",
    )


def _report(count: int, times: dict[str, list[float]]) -> None:
    what = "One wake" if count == 1 else f"{count} at once"
    for name, targets in TARGETS.items():
        if name in times:
            compare(what, times["Kimo"], name, times[name], targets.get(count, ""))
    if count == 1:
        kimo, bare, eager = (median(times[name]) for name in ("Kimo", BARE, EAGER))
        row("A missed probe costs a bare pod", f"{bare - eager:,.0f} ms")
        row("Kimo adds to an eager pod", f"{kimo - eager:,.0f} ms")


async def _time_bare_pods(
    namespace: Namespace, specs: list[dict[str, Any]], *, waits_for_ready: bool
) -> float:
    """Create pods directly, and return the milliseconds until all have answered a request."""
    api, path = Api(namespace.cluster.kubeconfig), f"/api/v1/namespaces/{namespace.name}/pods"
    addresses: dict[str, asyncio.Future[str]] = defaultdict(asyncio.Future)

    async def on_pod(pod: dict[str, Any], gone: bool) -> None:
        conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
        is_up = conditions.get("Ready") == "True" if waits_for_ready else "podIP" in pod["status"]
        if is_up and not (address := addresses[pod["metadata"]["name"]]).done():
            address.set_result(pod["status"]["podIP"])

    async def start(spec: dict[str, Any]) -> None:
        metadata = {"generateName": "bare-", "labels": {"bare": "yes"}}
        pod = await api.call("POST", path, {"metadata": metadata, "spec": spec | {"nodeName": None}})
        ip = await addresses[pod["metadata"]["name"]]
        while True:
            with suppress(OSError, asyncio.IncompleteReadError):
                return await _get(ip, 8000, "bare")
            await asyncio.sleep(POLL_S * len(specs))

    async with api.session:
        watching = asyncio.create_task(api.follow(path, on_pod))
        await asyncio.sleep(0.3)
        took_ms = await _time(start, specs)
        watching.cancel()
    return took_ms


async def _time(start: Callable[[Any], Awaitable[None]], items: list[Any]) -> float:
    began = time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*map(start, items)), 180)
    return (time.perf_counter() - began) * 1000


async def _get(ip: str, port: int, host: str) -> None:
    reader, writer = await asyncio.open_connection(ip, port)
    with closing(writer):
        writer.write(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        if not (start := await reader.readexactly(12)).endswith(b" 200"):
            raise SystemExit(f"A request failed: {start!r}")
