"""History costs nothing: counted in queries and in rows that PostgreSQL reads."""

from functools import partial

from django.contrib.auth.models import User
from django.db import connection

from environments.control import tasks
from environments.gateway import targets
from environments.workspaces.models import Environment
from tests.support.needs import on_local

HISTORY = ("workspaces_environment", "core_change")


def rows_read(plan):
    own = (
        plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
        if plan.get("Relation Name") in HISTORY
        else 0
    )
    return own * plan["Actual Loops"] + sum(map(rows_read, plan.get("Plans", [])))


def cost(work):
    queries = []

    def note(execute, sql, parameters, *rest):
        queries.append((sql, parameters))
        return execute(sql, parameters, *rest)

    with connection.execute_wrapper(note):
        work()
    rows = 0
    with connection.cursor() as cursor:
        for sql, parameters in (query for query in queries if query[0].startswith("SELECT")):
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", parameters)
            rows += rows_read(cursor.fetchone()[0][0]["Plan"])
    return len(queries), rows


def add_history(model_id):
    """Newer than the live rows, so that a list would have to pass over it."""
    changed = {
        "id": "'env-' || n",
        "state": "'deleted'",
        "created_at": "now()",
        "due_at": "NULL",
        "revision": "0",
    }
    columns = [field.column for field in Environment._meta.concrete_fields]
    with connection.cursor() as cursor:
        cursor.execute(
            f"""INSERT INTO workspaces_environment ({", ".join(columns)})
            SELECT {", ".join(changed.get(name, name) for name in columns)}
            FROM workspaces_environment, generate_series(1, 100000) n WHERE id = %s""",
            [model_id],
        )
        cursor.execute(
            """INSERT INTO core_change (kind, subject, target, at, reason, actor)
            SELECT 'environment', 'env-' || n / 10, 'active', now(), '', ''
            FROM generate_series(1, 1000000) n"""
        )
        cursor.execute("ANALYZE")


@on_local
def test_lists_the_pods_view_and_the_tick_cost_what_they_did(api, staff, runtime, client):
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
    work |= {"staff": partial(staff.get, "environments"), "tick": tasks.tick, "sweep": tasks.sweep}
    work["routes"] = partial(targets.load, [live[0]["host"]])
    for each in work.values():
        assert getattr(each(), "status_code", 200) == 200
    before = {name: cost(each) for name, each in work.items()}
    add_history(live[0].id)
    for name, each in work.items():
        queries, rows = cost(each)
        assert 0 < queries == before[name][0], name
        assert rows <= max(before[name][1], 2 * len(live)), name
    assert cost(lambda: Environment.objects.filter(reason="none").count())[1] >= 100_000, "The count can fail"


def test_a_list_makes_no_query_for_each_row(api):
    api.environment()
    few = cost(partial(api.all, "environments"))[0]
    for _ in range(5):
        api.environment()
    assert cost(partial(api.all, "environments"))[0] == few
