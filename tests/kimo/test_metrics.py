import math
import re
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import time_machine
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from environments.kinds.workspaces.models import Environment
from environments.nodes.models import Node
from kimo.core.models import Change
from kimo.core.observability import heartbeats
from kimo.core.scheduling import controllers, queues
from projects.webhooks.models import Delivery
from tests.support.api import status_and_code
from tests.support.cost import insert_copies, measure_cost
from tests.support.metrics import scrape
from tests.support.needs import on_local
from tests.support.outages import without_database, without_redis

TOKEN = "a-token-for-prometheus"


def get_metrics(api, secret=None):
    return api.get(f"{api.origin}/metrics", headers={"Authorization": f"Bearer {secret or api.key}"})


def test_metrics_require_a_staff_key_or_the_token(api, staff, settings):
    assert (status_and_code(get_metrics(api)), status_and_code(get_metrics(api, TOKEN))) == (
        (403, "forbidden"),
        (401, "unauthenticated"),
    )
    assert api.get(f"{api.origin}/metrics", headers={"Authorization": ""}).status_code == 401
    settings.METRICS_TOKEN = TOKEN
    assert get_metrics(api, TOKEN).status_code == get_metrics(staff).status_code == 200
    assert api.get("me", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 401


@on_local
def test_each_start_is_timed_once_from_when_it_was_asked_for(api, staff, runtime):
    environment = runtime.settle(api.environment(), "active")
    runtime.settle(api.instance(), "Running")
    runtime.settle(api.session(), "running").do("pause")
    environment.do("suspend")
    with time_machine.travel(timezone.now() + timedelta(hours=1)):
        environment.do("wake")
        runtime.settle(environment, "active")
    metrics = scrape(staff)
    counts = {
        kind: metrics["start_seconds_count", kind, "cold"] for kind in ("environment", "instance", "session")
    }
    assert counts == {"environment": 2, "instance": 1, "session": 1}
    assert metrics["start_seconds_bucket", "environment", "120.0", "cold"] == 2, (
        "Time suspended is not counted"
    )
    changes = list(Change.objects.filter(subject=environment.id).order_by("id"))
    took = sum((changes[up].at - changes[up - 1].at).total_seconds() for up in (1, 4))
    assert took <= metrics["start_seconds_sum", "environment", "cold"] < took + 5
    assert metrics["workloads", "environment", "active"] == metrics["workloads", "session", "paused"] == 1
    assert (
        metrics["workloads", "session", "running"] == metrics["start_seconds_count", "session", "warm"] == 0
    )
    assert metrics["changes_total", "environment", "starting"] == 2


def test_overdue_work_silent_meters_and_pending_deliveries_are_reported(api, staff):
    api.create("webhooks", url="http://127.0.0.1:9/", events=["environment.*"])
    api.environment()
    Node(name="quiet", cpu=1, memory_mib=1, meter_is_silent=True).save_new(reason="Seen", actor="test")
    Environment.objects.update(due_at=timezone.now() - timedelta(minutes=5))
    heartbeats.beat(heartbeats.COURIER)
    metrics = scrape(staff)
    assert metrics["overdue_seconds", "environment"] >= 300 > metrics["overdue_seconds", "session"] == 0
    assert (
        metrics["meter_silent", "quiet"]
        == metrics["nodes", "provisioning"]
        == metrics["deliveries_pending",]
        == 1
    )
    assert (metrics["process_up", "worker"], metrics["watch_age_seconds",]) == (0, math.inf)
    Delivery.objects.get().transition_to(Delivery.fail, reason="No answer", actor="test")
    heartbeats.record_watch_age(7)
    metrics = scrape(staff)
    assert (metrics["deliveries_pending",], metrics["deliveries_total", "failed"]) == (0, 1)
    assert 7 <= metrics["watch_age_seconds",] < 100


def test_a_queue_lags_by_its_oldest_task_in_redis_or_in_any_worker(staff):
    assert scrape(staff)["queue_lag_seconds", "worker"] == 0
    with time_machine.travel(time.time() - 100):
        controllers.reconcile.delay("sweep")
    controllers.reconcile.delay("sweep")
    with time_machine.travel(time.time() + 100):  # The reports must not expire on a slow machine.
        queues.report("porter", 50), queues.report("porter", 2)
    metrics = scrape(staff)
    assert 100 <= metrics["queue_lag_seconds", "worker"] < 200
    assert (metrics["queue_lag_seconds", "porter"], metrics["queue_lag_seconds", "courier"]) == (50, 0)


def test_metrics_report_a_server_that_is_down_and_still_serve_the_rest(api, staff, settings):
    settings.METRICS_TOKEN = TOKEN
    assert scrape(staff)["server_up", "database"] == 1
    with without_redis():
        metrics = scrape(staff)
    assert (metrics["server_up", "redis"], metrics["workloads", "session", "running"]) == (0, 0)
    assert ("process_up", "worker") not in metrics
    with without_database():
        for metrics in (scrape(staff), scrape(staff, TOKEN)):
            assert (metrics["server_up", "database"], metrics["process_up", "worker"]) == (0, 0)
            assert ("workloads", "session", "running") not in metrics
        assert get_metrics(api).status_code == 503


def test_the_cost_of_a_scrape_does_not_grow_with_history(api, staff):
    api.create("webhooks", url="http://127.0.0.1:9/", events=["environment.*"])
    api.environment()
    before = measure_cost(partial(scrape, staff))
    ended = {"id": "'old-' || n", "due_at": "NULL"}
    insert_copies(Environment.objects.get(), 5000, state="'deleted'", **ended)
    insert_copies(Delivery.objects.get(), 5000, state="'succeeded'", **ended)
    insert_copies(Change.objects.last(), id="n + 1000000000")
    queries, rows = measure_cost(partial(scrape, staff))
    assert (queries, rows <= before[1] + 10) == (before[0], True)


def test_the_docs_name_every_metric_and_no_other(staff):
    page = Path(__file__).parents[2].joinpath("docs/operations/monitoring.md").read_text()
    served = {family.name for family in text_string_to_metric_families(get_metrics(staff).text)}
    assert {re.sub("_(total|bucket)$", "", name) for name in re.findall(r"\bkimo_\w+", page)} == served
