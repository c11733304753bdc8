"""Kimo's uses of its dependencies' undocumented APIs. Each test fails if an upgrade moves one."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import uvicorn
from django.contrib.admin import ModelAdmin, SimpleListFilter
from django.db import connection, connections
from psycopg_pool import ConnectionPool
from storages.utils import safe_join

from kimo.celery import BeatScheduler, app
from kimo.core.db.postgres import base
from kimo.core.models import Counter
from kimo.web import WebServer

# This script runs in a subprocess, since a Celery worker takes over logging.
WORKER = """
import queue, threading
from celery import Celery, signals
from celery.contrib.testing.worker import start_worker
from celery.worker import state
from kimo.core.scheduling.fairness import current_tenant
from kimo.core.scheduling.task_pool import FairTaskPool

app = Celery(broker="memory://")
app.conf.update(worker_prefetch_multiplier=0, broker_transport_options={"polling_interval": 0.01})
seen, received, gate = queue.Queue(), threading.Semaphore(0), threading.Event()

@signals.task_received.connect
def receive(request, **_):
    request.request_dict["added"] = "on arrival"
    received.release()

@app.task(bind=True)
def work(self):
    seen.put((self.request.get("added"), current_tenant.get()))
    gate.wait(30)

with start_worker(app, pool=FairTaskPool, perform_ping_check=False):
    try:
        for number in range(3):  # Once the last is received, the one before it has been reserved.
            work.apply_async(headers={"number": number, "tenant": "one"})
            assert received.acquire(timeout=30)
        assert seen.get(timeout=30) == ("on arrival", "one")
        requests = list(state.requests.values())
        started = {each.request_dict["number"]: bool(each.time_start) for each in requests}
        assert (started[0], started[1]) == (True, False), started
    finally:
        gate.set()
"""


def test_celery_lists_waiting_tasks_and_passes_their_request_dict_on(monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")  # Otherwise Celery would use Kimo's own app.
    worker = subprocess.run([sys.executable, "-c", WORKER], capture_output=True, text=True, timeout=120)
    assert worker.returncode == 0, worker.stderr


def test_celery_beat_calls_the_schedulers_overrides(monkeypatch):
    monkeypatch.setattr(BeatScheduler, "adjust", adjust := Mock(side_effect=lambda seconds: seconds))
    monkeypatch.setattr(BeatScheduler, "apply_async", apply_async := Mock())
    beat = BeatScheduler(app)
    beat.apply_entry(beat.schedule["tick"])
    assert apply_async.call_count == 1
    beat.tick()
    assert adjust.called


def test_django_gives_a_querysets_sql_and_its_cursor_fills_in_the_parameters(db):
    Counter.objects.create(name="it's 100%", used=7)
    query = Counter.objects.filter(name="it's 100%").values("used").query
    with connection.cursor() as cursor:
        cursor.execute(cursor.mogrify(*query.sql_with_params()))
        assert cursor.fetchall() == [(7,)]


def test_django_takes_each_connection_from_its_pool_through_get_new_connection(db, monkeypatch):
    monkeypatch.setattr(base, "_was_closed_by_server", was_closed := Mock(return_value=True))
    other = connections.create_connection("default")
    try:
        other.ensure_connection()
        assert isinstance(other.pool, ConnectionPool)
        assert (was_closed.call_count, other.is_usable()) == (1, True)
    finally:
        other.close()


@pytest.mark.parametrize(
    ("owner", "method"), [(SimpleListFilter, "has_output"), (ModelAdmin, "response_action")]
)
def test_djangos_admin_has_the_methods_that_the_console_overrides(owner, method):
    assert callable(getattr(owner, method))


def test_uvicorn_calls_shutdown_as_it_stops(monkeypatch):
    calls = []

    async def shutdown(self, sockets=None):
        calls.append(sockets)

    async def skip(self, sockets=None):
        self.started = True

    monkeypatch.setattr(WebServer, "shutdown", shutdown)
    monkeypatch.setattr(WebServer, "startup", skip)  # The server must not open a socket.
    monkeypatch.setattr(WebServer, "main_loop", skip)
    WebServer(uvicorn.Config(Mock(), lifespan="off", ws="none", log_config=None)).run()
    assert calls == [None]


def test_django_storages_joins_a_key_to_its_prefix_and_keeps_it_inside():
    assert (safe_join("", "a/b"), safe_join("kimo", "a/b")) == ("a/b", "kimo/a/b")
    with pytest.raises(ValueError, match="outside"):
        safe_join("kimo", "../a")
