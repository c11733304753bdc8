"""A claim from a pool against the same template's cold start, both from the API call to the first byte."""

import time
from pathlib import Path
from statistics import median

from tests.cluster.cluster import TestCluster
from tests.support.stack import Stack
from tests.support.waiting import eventually

ROUNDS = 9
BOOTS = {"quick": "", "3 s to boot": "sleep 3; "}
SERVER = "exec python3 -m http.server $PORT"


def run(folder: Path) -> None:
    # With the node's delays off, a cold start is as quick as it can be.
    with TestCluster(folder / "cluster", start_delay_s=0, stop_delay_s=0) as cluster:
        namespace = cluster.namespace()
        with Stack(folder, **namespace.settings()) as stack:
            stack.api.delete(f"environments/{stack.api.all('environments')[0]['id']}")
            for kind in ("instances", "environments"):
                for label, boot in BOOTS.items():
                    warm, cold = _compare(
                        stack, kind, {"command": boot + SERVER, "files": {"index.html": "hi"}}
                    )
                    print(f"  {kind}, {label}: warm {_spread(warm)}, cold {_spread(cold)}")
                    print(f"     {median(warm) / median(cold):.3f} times")


def _compare(stack: Stack, kind: str, definition: dict) -> tuple[list[float], list[float]]:
    pooled = stack.api.template(**definition, pool_size=1, pool_for=kind)
    plain = stack.api.template(**definition)
    times: dict[str, list[float]] = {"warm": [], "cold": []}
    for _ in range(ROUNDS):
        for start, template in (("warm", pooled), ("cold", plain)):
            eventually(lambda: stack.api.read(f"templates/{pooled['id']}")["spares"], 60)
            eventually(lambda: len(stack.api.all("pods", helpers=True)) == 1, 60)
            body = {
                "template": template["name"],
                **({"team": "a"} if kind == "instances" else {"public": True}),
            }
            began = time.perf_counter()
            made = stack.api.create(f"{kind}?wait=60", **body)
            stack.request(made.get("endpoint") or made["url"]).raise_for_status()
            times[start].append((time.perf_counter() - began) * 1000)
            if made["start"] != start:
                raise SystemExit(f"A start that should have been {start} was not.")
            stack.api.delete(f"{kind}/{made['id']}")
    stack.api.post(f"templates/{pooled['id']}:deprecate")
    return times["warm"], times["cold"]


def _spread(times: list[float]) -> str:
    return f"{median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"
