"""The parts of the scale benchmark that need Kimo's own code and database."""

import time
from collections.abc import Callable
from datetime import timedelta
from unittest.mock import patch

from django.conf import settings
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.test import Client
from django.utils import timezone
from msgspec.structs import replace

from billing import rating
from billing.models import BillingInterval
from environments.gateway import targets
from environments.kinds.workspaces.models import Environment
from environments.runtime import current
from kimo.core.scheduling import controllers, scheduler
from kimo.core.scheduling.controllers import registry
from tests.support.cost import insert_copies

CHANGES = """INSERT INTO core_change (kind, subject, source, target, at, reason, actor)
SELECT 'environment', 'env-' || mod(n, %(environments)s) + 1, states[step], states[step + 1],
    now() - (%(changes)s - n) * interval '1 s', 'The benchmark made it up', 'benchmark'
FROM generate_series(1, %(changes)s) n, LATERAL (
    SELECT ARRAY['suspended', 'starting', 'active', 'suspended'], mod(n / %(environments)s, 3) + 1
) cycle (states, step)"""
PODS_OF_A_NODE = 100


def fill(model_id: str, environments: int, changes: int) -> None:
    """Fill the database with suspended copies of one environment, and with changes for them."""
    names = dict.fromkeys(("id", "name", "host"), "'env-' || n")
    ages = dict.fromkeys(("created_at", "changed_at"), "now() - n * interval '1 minute'")
    asleep = {"state": "'suspended'", "due_at": "NULL", "pod_ip": "''"}
    insert_copies(Environment(pk=model_id), environments, **names, **ages, **asleep)
    with connection.cursor() as cursor:
        cursor.execute(CHANGES, {"environments": environments, "changes": changes})
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")


def log_in() -> str:
    """Log in as the admin user, and return the session cookie."""
    (client := Client()).force_login(User.objects.get(username="admin"))
    return f"{settings.SESSION_COOKIE_NAME}={client.session.session_key}"


def close_database() -> None:
    connection.close()
    connection.close_pool()


def idle_tick() -> float:
    return _time(scheduler.tick)


def full_tick() -> float:
    with patch.object(scheduler, "find_due", return_value=(set(registry), set(registry))):
        return _time(scheduler.tick)


def sweep() -> float:
    return _time(lambda: controllers.reconcile("sweep"))


@transaction.atomic
def unit_costs(running_id: str) -> list[tuple[str, str]]:
    """Return (label, time) for work that grows with the number of running environments.

    Every environment is made to look active, in a transaction that is rolled back.
    """
    model, (pod,) = Environment.objects.get(pk=running_id), current.workloads().list(running_id)
    Environment.objects.filter(state="suspended").update(
        state="active", pod_ip=model.pod_ip, pod_ports=model.pod_ports
    )
    rows = list(Environment.objects.all())
    pods = [replace(pod, ref=each.ref) for each in rows]
    interval = BillingInterval.objects.get(subject=running_id, ended_at=None)
    insert_copies(interval, PODS_OF_A_NODE, id="n + 1000000", subject="'env-' || n")

    def report(count: int) -> None:
        times = (now := timezone.now()) - timedelta(seconds=60), now
        rating.charge_reported_usage(
            "local", [rating.ReportedUsage(f"env-{n + 1}", model.generation, *times) for n in range(count)]
        )

    report(PODS_OF_A_NODE)
    work = {
        "If all ran: the sweep holds rows against pods": lambda: list(
            registry[model.kind].find_drifted(pods)
        ),
        "If all had visitors: a gateway re-reads the routes": lambda: targets.load(
            [each.host for each in rows]
        ),
        "Charging a meter's report of one pod": lambda: report(1),
        f"The same, of {PODS_OF_A_NODE} pods of one organization": lambda: report(PODS_OF_A_NODE),
    }
    costs = [(name, f"{min(_time(each) for _ in range(3)):,.0f} ms") for name, each in work.items()]
    transaction.set_rollback(True)
    return costs


def _time(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000
