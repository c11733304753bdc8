"""Task deduplication in a one-thread Celery worker. It runs in a subprocess, as it takes over logging."""

import json
import subprocess
import sys

WORKER = """
import json, queue, sys, threading
from celery import Celery, signals
from celery.contrib.testing.worker import start_worker

app = Celery(broker="memory://", task_cls="kimo.core.scheduling.queues:TracedTask")
app.conf.update(worker_prefetch_multiplier=0, broker_transport_options={"polling_interval": 0.01})
started, received, gate = queue.Queue(), queue.Queue(), threading.Event()
signals.task_received.connect(lambda **_: received.put(None), weak=False)

@app.task
def work(name):
    started.put(name)
    gate.wait()

with start_worker(app, pool="threads", perform_ping_check=False):
    first, *others = sys.argv[1:]
    work.delay(first)
    names = [started.get()]
    for name in [*others, "last"]:
        work.delay(name), received.get()
    received.get()
    gate.set()
    print(json.dumps(names + list(iter(started.get, "last"))), file=sys.__stdout__)
"""


def test_queued_duplicates_run_once_and_a_duplicate_of_a_started_task_runs_again(monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")  # Otherwise Celery would use Kimo's own app.
    command = [sys.executable, "-c", WORKER, "a", "b", "a", "b", "c", "a", "b"]
    worker = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert worker.returncode == 0, worker.stderr
    assert json.loads(worker.stdout) == ["a", "b", "a", "c"]
