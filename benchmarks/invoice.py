"""Times closing a period with a million rows of usage, against one with 100,000."""

import os
import time
import tracemalloc
from multiprocessing import get_context
from pathlib import Path

import django
import psutil
from django.core.management import call_command
from django.db import connection, transaction

from benchmarks.figures import compare, row
from kimo import config
from kimo.core.child_processes import PidRegistry
from kimo.stack import servers
from kimo.stack.supervisor import Supervisor

SIZES = (100_000, 1_000_000)
ROUNDS = 7
COMMON = "organization_id, project_id, subject, name, meter, size_bytes, started_at, ended_at"
FILL = f"""
WITH intervals AS (
    INSERT INTO billing_stretch ({COMMON}, generation)
    SELECT %(organization)s, %(project)s, 'ses-' || left(md5(n::text), 20), 'sandbox',
        'tier' || mod(n, 5) + 1 || '.session_s', 0, start, start + interval '1 s', 1
    FROM generate_series(1, %(rows)s) n, LATERAL (SELECT %(start)s + n * interval '1 ms') moment (start)
    RETURNING *
)
INSERT INTO billing_usage ({COMMON}, stretch_id, invoice_id, node, quantity, unit_price)
SELECT {COMMON}, id, %(invoice)s, 'local', 1, 0.000014 FROM intervals
"""


def run(folder: Path) -> None:
    results = []
    for rows in SIZES:
        with get_context("spawn").Pool(1) as pool:  # Each size has a database and a Django of its own.
            results.append(pool.apply(measure, [folder / str(rows), rows]))
    (small_times, small_memory), (large_times, large_memory) = results
    compare(f"Closing {SIZES[1]:,} rows of usage", large_times, f"{SIZES[0]:,}", small_times, "≤ 12")
    row(
        "Most memory, in Python and in the connection",
        large_memory,
        f"{SIZES[0]:,}: {small_memory}",
        target="flat",
    )


def measure(folder: Path, rows: int) -> tuple[list[float], str]:
    os.environ |= {
        "KIMO_HOME": str(folder),
        "DJANGO_SETTINGS_MODULE": "kimo.settings",
        "KIMO_LOG_LEVEL": "error",
    }
    django.setup()
    from billing.lifecycle import finalize_invoice
    from projects.lifecycle import create_organization

    with Supervisor(PidRegistry(config.home().folder("pids"))) as supervisor:
        servers.start_redis(supervisor, config.home())
        servers.start_postgres(supervisor, config.home())
        call_command("migrate", verbosity=0)
        organization = create_organization("Large", actor="benchmark")
        draft, cursor = organization.invoices.get(), connection.cursor()
        owners = {"organization": organization.pk, "project": organization.projects.get().pk}
        cursor.execute(FILL, owners | {"invoice": draft.pk, "start": draft.period_start, "rows": rows})
        cursor.execute("VACUUM ANALYZE")
        connection.close()
        connection.close_pool()
        connection.ensure_connection()  # A new connection holds no memory from filling the tables.
        backend = psutil.Process(connection.connection.info.backend_pid)

        def close() -> float:
            """Return the seconds to finalize the draft, and roll back so that all rounds do equal work."""
            with transaction.atomic():
                began = time.perf_counter()
                finalize_invoice(draft, actor="benchmark")
                took_s = time.perf_counter() - began
                assert sum(line.quantity for line in draft.lines.all()) == rows
                transaction.set_rollback(True)
            return took_s

        close()
        times = [close() * 1000 for _ in range(ROUNDS)]
        tracemalloc.start()
        close()
        peak_kib, own_mib = tracemalloc.get_traced_memory()[1] / 2**10, _private_mib(backend)
        connection.close_pool()
    return times, f"{peak_kib:.0f} KiB and {own_mib:.0f} MiB"


def _private_mib(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20
