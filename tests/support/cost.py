"""Measures work by its queries, and by the rows that PostgreSQL reads from the tables that keep growing."""

from django.db import connection

GROWING_TABLES = (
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
    """Return how many rows a query plan read from the tables that keep growing."""
    own = (
        plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
        if plan.get("Relation Name") in GROWING_TABLES
        else 0
    )
    return own * plan["Actual Loops"] + sum(map(rows_read, plan.get("Plans", [])))


def measure_cost(work):
    """Call `work`, and return the number of its queries and of the rows that its SELECTs read."""
    queries = []

    def record(execute, sql, parameters, *rest):
        queries.append((sql, parameters))
        return execute(sql, parameters, *rest)

    with connection.execute_wrapper(record):
        work()
    rows = 0
    with connection.cursor() as cursor:
        for sql, parameters in (query for query in queries if query[0].startswith("SELECT")):
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", parameters)
            rows += rows_read(cursor.fetchone()[0][0]["Plan"])
    return len(queries), rows


def insert_copies(row, copies=20_000, **changed):
    """Insert copies of a row. `changed` maps columns to SQL, in which `n` is the copy's number."""
    table, columns = row._meta.db_table, [field.column for field in row._meta.concrete_fields]
    with connection.cursor() as cursor:
        cursor.execute(
            f"""INSERT INTO {table} ({", ".join(columns)})
            SELECT {", ".join(changed.get(name, name) for name in columns)}
            FROM {table}, generate_series(1, {copies}) n WHERE id = %s""",
            [row.pk],
        )
        cursor.execute(f"ANALYZE {table}")
