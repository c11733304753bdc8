"""Tests that history adds no queries, and no rows for PostgreSQL to read."""

from functools import partial

import pytest
from django.contrib.auth.models import User
from django.db import connection

from environments.controller.sweep import sweep
from environments.gateway import targets
from environments.kinds.workspaces.models import Environment
from kimo.core.scheduling import scheduler
from tests.support.cost import insert_copies, measure_cost
from tests.support.needs import on_local


def add_history(model_id):
    """Add deleted rows that are newer than the live rows, so that a list would have to skip them."""
    deleted = {"state": "'deleted'", "due_at": "NULL", "revision": "0"}
    insert_copies(Environment(pk=model_id), 100_000, id="'env-' || n", created_at="now()", **deleted)
    with connection.cursor() as cursor:
        cursor.execute(
            """INSERT INTO core_change (kind, subject, target, at, reason, actor)
            SELECT 'environment', 'env-' || n / 10, 'active', now(), '', ''
            FROM generate_series(1, 1000000) n"""
        )
        cursor.execute("ANALYZE")


@pytest.mark.slow
@on_local
def test_history_does_not_increase_the_cost_of_lists_the_pods_view_or_the_tick(api, staff, runtime, client):
    live = [runtime.settle(api.environment(), "active") for _ in range(3)]
    client.force_login(User.objects.create_superuser("admin"))
    paths = ["environments", "environments?status=active", "environments?project=default", "pods"]
    work = {
        path: partial(api.get, path) for path in [*paths, f"{live[0].path}/trace", f"{live[0].path}:ensure"]
    }
    pages = [
        "/admin/pods/",
        "/admin/workspaces/environment/",
        f"/admin/workspaces/environment/{live[0].id}/change/",
    ]
    work |= {page: partial(client.get, page) for page in pages}
    work |= {"staff": partial(staff.get, "environments"), "tick": scheduler.tick, "sweep": sweep}
    work["routes"] = partial(targets.load, [live[0]["host"]])
    for each in work.values():
        assert getattr(each(), "status_code", 200) == 200
    before = {name: measure_cost(each) for name, each in work.items()}
    add_history(live[0].id)
    for name, each in work.items():
        queries, rows = measure_cost(each)
        assert 0 < queries == before[name][0], name
        assert rows <= max(before[name][1], 2 * len(live)), name
    assert measure_cost(lambda: Environment.objects.filter(reason="none").count())[1] >= 100_000, (
        "The measurement detects a full scan"
    )


def test_a_list_makes_no_query_for_each_row(api):
    api.environment()
    few = measure_cost(partial(api.all, "environments"))[0]
    for _ in range(5):
        api.environment()
    assert measure_cost(partial(api.all, "environments"))[0] == few
