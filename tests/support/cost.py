"""What work costs, counted in queries and in rows that PostgreSQL reads from the tables that grow."""

from django.db import connection

HISTORY = (
    "workspaces_environment",
    "challenges_instance",
    "sandboxes_session",
    "runs_run",
    "core_change",
    "billing_stretch",
    "billing_usage",
    "webhooks_event",
    "webhooks_delivery",
)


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


def multiply(row, copies=20_000, **changed):
    """Add copies of a row. `changed` holds SQL, in which `n` is the copy's number."""
    table, columns = row._meta.db_table, [field.column for field in row._meta.concrete_fields]
    with connection.cursor() as cursor:
        cursor.execute(
            f"""INSERT INTO {table} ({", ".join(columns)})
            SELECT {", ".join(changed.get(name, name) for name in columns)}
            FROM {table}, generate_series(1, {copies}) n WHERE id = %s""",
            [row.pk],
        )
        cursor.execute(f"ANALYZE {table}")
