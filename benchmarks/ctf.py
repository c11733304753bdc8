"""Launches 100 teams at once on the local runtime, and times their expiry events at a scoreboard."""

import html
import time
from collections import Counter
from datetime import datetime
from pathlib import Path
from statistics import median

from benchmarks.figures import row
from tests.support.receiver import Receiver
from tests.support.stack import Stack
from tests.support.waiting import eventually, run_concurrently

TEAMS = 100
# With the TTL, some teams are warned while others still start. With the closing time, all expire at once.
TTL_S = 63
CLOSES_IN_S = 85


def run(folder: Path) -> None:
    with Stack(folder) as stack, Receiver() as scoreboard:
        stack.api.create("webhooks", url=scoreboard.url, events=["instance.*"])
        _run_competition(stack, scoreboard, f"A TTL of {TTL_S} s", {"ttl_override": TTL_S})
        stack.api.create("projects", name="finals", closes_at=time.time() + CLOSES_IN_S)
        _run_competition(stack, scoreboard, "One closing time", {"project": "finals"})


def _run_competition(stack: Stack, scoreboard: Receiver, title: str, settings: dict) -> None:
    def launch(team: int) -> tuple[int, dict]:
        body = {"template": "demo-web", "team": f"team {team}", **settings}
        response = stack.api.post("instances?wait=60", json=body)
        return response.status_code, response.json()

    scoreboard.requests.clear()
    began = time.perf_counter()
    responses = run_concurrently(*(lambda team=team: launch(team) for team in range(TEAMS)))
    took_s = time.perf_counter() - began
    made = [body for status, body in responses if status == 201 and body["endpoint"]]
    if len(made) < TEAMS:
        raise SystemExit(f"Not every team got an instance: {Counter(status for status, _ in responses)}")
    pages = (html.unescape(stack.request(each["endpoint"], "/?q='+OR+1=1--").text) for each in made)
    own = {each["flag"] for each, page in zip(made, pages, strict=True) if each["flag"] in page}
    if len(own) < TEAMS:
        raise SystemExit(f"Only {len(own)} instances serve a flag of their own.")
    row(f"{title}: all {TEAMS} run after", f"{took_s:.1f} s")
    time.sleep(max(_timestamp(each["expires_at"]) for each in made) - time.time() + 3)
    eventually(lambda: scoreboard.types().count("instance.expired") == TEAMS)
    for kind, notice_s in (("instance.expiring", 60), ("instance.expired", 0)):
        received = [each for each in scoreboard.requests if each.event["type"] == kind]
        due = [_timestamp(each.event["data"]["expires_at"]) - notice_s for each in received]
        late = [each.at - at for each, at in zip(received, due, strict=True)]
        if len(late) != TEAMS:
            raise SystemExit(f"The scoreboard heard {kind} {len(late)} times.")
        row(f"`{kind}` is late by", f"{median(late):.2f} s, at most {max(late):.2f}", target="≤ 2 s")
    eventually(lambda: not [pod for pod in stack.api.all("pods") if pod["kind"] == "instance"])


def _timestamp(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()
