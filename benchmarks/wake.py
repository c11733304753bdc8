"""A wake through Kimo against a bare pod of the same manifest, both to the first byte."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from tests.cluster.cluster import TestCluster
from tests.cluster.node.api import Api
from tests.support.stack import Stack
from tests.support.waiting import eventually

APP = {"command": ["python3", "-m", "http.server", "8000"], "files": {}}
ROUNDS = {1: 9, 30: 5}


def run(folder: Path) -> None:
    # With the node's delays off, nothing hides what Kimo adds.
    with TestCluster(folder / "cluster", start_delay_s=0, stop_delay_s=0) as cluster:
        namespace = cluster.namespace()
        with Stack(folder, **namespace.settings()) as stack:
            stack.api.delete(f"environments/{stack.api.all('environments')[0]['id']}")
            template = stack.api.template(**APP)["name"]
            environments = [stack.environment(template=template) for _ in range(max(ROUNDS))]
            for environment in environments:
                environment.becomes("active", 120)
            specs = [pod["spec"] for pod in namespace.get("pods", "-lkimo.dev/role=main")]

            def clear() -> None:
                for environment in environments:
                    stack.api.post(f"{environment.path}:suspend")
                namespace.kubectl("delete", "pods", "-lbare", "--wait=false")
                eventually(lambda: not namespace.get("pods"), 90)
                time.sleep(2)

            for count, rounds in ROUNDS.items():
                bare, kimo = [], []
                for _ in range(rounds):
                    clear()
                    bare.append(asyncio.run(_bare(cluster.kubeconfig, namespace.name, specs[:count])))
                    clear()
                    hosts = [httpx.URL(each.url).host for each in environments[:count]]
                    kimo.append(asyncio.run(_time(lambda host: _get("127.0.0.1", stack.port, host), hosts)))
                _report(count, bare, kimo)


def _report(count: int, bare: list[float], kimo: list[float]) -> None:
    for name, found in (("bare", bare), ("Kimo", kimo)):
        print(f"  {count:>2} at once, {name}: {median(found):5.0f} ms ({min(found):.0f} to {max(found):.0f})")
    print(f"     {median(kimo) / median(bare):.2f} times; Kimo adds {median(kimo) - median(bare):.0f} ms")


async def _bare(kubeconfig: Path, namespace: str, specs: list[dict[str, Any]]) -> float:
    api, path = Api(kubeconfig), f"/api/v1/namespaces/{namespace}/pods"
    addresses: dict[str, asyncio.Future[str]] = defaultdict(asyncio.Future)

    async def note(pod: dict[str, Any], gone: bool) -> None:
        conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
        if conditions.get("Ready") == "True" and not (address := addresses[pod["metadata"]["name"]]).done():
            address.set_result(pod["status"]["podIP"])

    async def start(spec: dict[str, Any]) -> None:
        metadata = {"generateName": "bare-", "labels": {"bare": "yes"}}
        pod = await api.call("POST", path, {"metadata": metadata, "spec": spec | {"nodeName": None}})
        await _get(await addresses[pod["metadata"]["name"]], 8000, "bare")

    async with api.session:
        watching = asyncio.create_task(api.follow(path, note))
        await asyncio.sleep(0.3)
        took_ms = await _time(start, specs)
        watching.cancel()
    return took_ms


async def _time(start: Callable[[Any], Awaitable[None]], items: list[Any]) -> float:
    began = time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*map(start, items)), 90)
    return (time.perf_counter() - began) * 1000


async def _get(ip: str, port: int, host: str) -> None:
    reader, writer = await asyncio.open_connection(ip, port)
    writer.write(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    if not (start := await reader.readexactly(12)).endswith(b" 200"):
        raise SystemExit(f"A request failed: {start!r}")
    writer.close()
