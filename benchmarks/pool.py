"""Times a warm start against a cold start of the same template, from the API call to the first byte."""

import time
from pathlib import Path

from benchmarks.figures import compare, need_cluster
from tests.cluster.cluster import TestCluster
from tests.support.stack import Stack
from tests.support.waiting import eventually

ROUNDS = 5
BOOTS = {"a quick app": "", "an app that boots in 3 s": "sleep 3; "}
SERVER = "exec python3 -m http.server $PORT"


def run(folder: Path) -> None:
    need_cluster()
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
                    compare(f"A warm {kind[:-1]} of {label}", warm, "Cold", cold, "≤ 0.33")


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
