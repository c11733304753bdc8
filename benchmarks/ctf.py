"""A hundred teams launch at once on the local runtime, and a scoreboard times the warnings and the ends."""

import html
import time
from collections import Counter
from datetime import datetime
from pathlib import Path
from statistics import median

from tests.support.receiver import Receiver
from tests.support.stack import Stack
from tests.support.waiting import at_once, eventually

TEAMS = 100
# The first warns teams while others are still starting. In the second, all time runs out in one instant.
TTL_S = 63
CLOSES_IN_S = 90


def run(folder: Path) -> None:
    with Stack(folder) as stack, Receiver() as scoreboard:
        stack.api.create("webhooks", url=scoreboard.url, events=["instance.*"])
        print(f"  With a TTL of {TTL_S} s")
        _event(stack, scoreboard, {"ttl_override": TTL_S})
        print("  With one closing time for all")
        stack.api.create("projects", name="finals", closes_at=time.time() + CLOSES_IN_S)
        _event(stack, scoreboard, {"project": "finals"})


def _event(stack: Stack, scoreboard: Receiver, settings: dict) -> None:
    def launch(team: int) -> tuple[int, dict]:
        body = {"template": "demo-web", "team": f"team {team}", **settings}
        response = stack.api.post("instances?wait=60", json=body)
        return response.status_code, response.json()

    scoreboard.requests.clear()
    began = time.perf_counter()
    answers = at_once(*(lambda team=team: launch(team) for team in range(TEAMS)))
    took_s = time.perf_counter() - began
    made = [body for status, body in answers if status == 201 and body["endpoint"]]
    if len(made) < TEAMS:
        raise SystemExit(f"Not every team got an instance: {Counter(status for status, _ in answers)}")
    pages = (html.unescape(stack.request(each["endpoint"], "/?q='+OR+1=1--").text) for each in made)
    own = {each["flag"] for each, page in zip(made, pages, strict=True) if each["flag"] in page}
    print(f"    all running after {took_s:.1f} s; {len(own)} serve a flag of their own")
    time.sleep(max(_seconds(each["expires_at"]) for each in made) - time.time() + 3)
    eventually(lambda: scoreboard.types().count("instance.expired") == TEAMS)
    for kind, notice_s in (("instance.expiring", 60), ("instance.expired", 0)):
        heard = [each for each in scoreboard.requests if each.event["type"] == kind]
        due = [_seconds(each.event["data"]["expires_at"]) - notice_s for each in heard]
        recorded = [_seconds(each.event["timestamp"]) - at for each, at in zip(heard, due, strict=True)]
        received = [each.at - at for each, at in zip(heard, due, strict=True)]
        print(f"    {len(heard)} {kind}: recorded {_lateness(recorded)}, received {_lateness(received)}")
    eventually(lambda: not [pod for pod in stack.api.all("pods") if pod["kind"] == "instance"])


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _lateness(delays: list[float]) -> str:
    return f"{median(delays):.2f} s late (at most {max(delays):.2f})"
