import random
import threading
from collections import defaultdict
from contextlib import suppress
from datetime import datetime

import psutil
import psycopg

from tests.support.needs import only_local
from tests.support.waiting import eventually, run_concurrently, throughout


@only_local
def test_with_workers_killed_at_random_every_event_arrives_and_a_repeat_has_its_id(stack, receiver):
    scoreboard, rng, done = receiver(delay_s=0.05), random.Random(1), threading.Event()
    projects = [stack.api.create("projects", name=f"flicker {number}")["id"] for number in range(5)]
    secret = stack.api.create("webhooks", url=scoreboard.url, events=["project.*"])["secret"]

    def toggle_projects():
        for attempt in range(40):
            for project in projects:
                stack.api.post(
                    f"projects/{project}:{'enable' if attempt % 2 else 'disable'}"
                ).raise_for_status()
            done.wait(0.2)

    def kill():
        for _ in range(4):
            # Kill while a request is being answered, so that the courier cannot know the outcome.
            enough = len(scoreboard.requests) + rng.randrange(5, 40)
            while len(scoreboard.requests) < enough and not done.wait(0.005):
                pass
            for name in ("courier", "worker")[: rng.choice([1, 2])]:
                with suppress(AttributeError, psutil.Error):  # The process is restarting.
                    stack.process(name).kill()

    timeout = threading.Timer(90, done.set)
    timeout.start()
    assert run_concurrently(toggle_projects, kill) == [None, None]
    timeout.cancel()
    events = [each for project in projects for each in stack.api.all("events", subject=project)[:-1]]
    assert len(events) == 200
    eventually(
        lambda: {each["id"] for each in events} == {r.headers["webhook-id"] for r in scoreboard.requests}, 90
    )
    ids_by_sequence = defaultdict(list)
    for request in scoreboard.requests:
        assert request.verify(secret) in events
        ids_by_sequence[request.event["sequence"]].append(request.headers["webhook-id"])
    assert any(len(ids) > 1 for ids in ids_by_sequence.values()), "Some kill cut off an attempt"
    assert all(len(set(ids)) == 1 for ids in ids_by_sequence.values())


@only_local
def test_a_retry_hours_away_outlives_its_worker_and_redis_and_happens_once(stack, receiver):
    scoreboard = receiver(status=500)
    webhook = stack.api.create("webhooks", url=scoreboard.url, events=["template.ready"])
    path = f"webhooks/{webhook['id']}/deliveries"

    def skip_ahead(change):
        with psycopg.connect(stack.home.database_url) as database:
            database.execute(f"UPDATE webhooks_delivery SET {change} WHERE id = %s", [delivery["id"]])

    stack.api.template()
    (delivery,) = eventually(lambda: [each for each in stack.api.all(path) if each["attempts"]])
    skip_ahead("attempt_count = 5, due_at = now()")
    eventually(lambda: len(stack.api.all(path)[0]["attempts"]) == 2)
    (delivery,) = stack.api.all(path)
    pause = datetime.fromisoformat(delivery["next_attempt_at"]) - datetime.fromisoformat(
        delivery["attempts"][1]["at"]
    )
    assert 5.3 < pause.total_seconds() / 3600 < 6.7
    stack.kill("courier"), stack.kill("worker"), stack.redis().flushall()
    eventually(stack.is_ready)
    throughout(lambda: len(scoreboard.requests) == 2, 2)
    skip_ahead("due_at = now()")
    eventually(lambda: len(scoreboard.requests) == 3)
    throughout(lambda: len(scoreboard.requests) == 3, 2)


@only_local
def test_receivers_that_never_answer_delay_neither_a_quick_one_nor_starts(stack, receiver):
    """Everything finishes before the first attempt at any silent receiver has timed out."""
    silent, quick = receiver(delay_s=600), receiver()
    hooks = [stack.api.create("webhooks", url=each.url)["id"] for each in [silent] * 12 + [quick]]
    template = stack.api.template()["name"]
    made = [stack.api.instance(template=template, team=str(team)) for team in range(3)]
    eventually(lambda: all("instance.running" in quick.types(instance.id) for instance in made))
    assert len(silent.requests) >= 12
    assert not any(each["attempts"] for each in stack.api.all(f"webhooks/{hooks[-2]}/deliveries"))
