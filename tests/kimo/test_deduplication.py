"""Celery's own worker, with one thread, in a process of its own since it takes over the logging."""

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


def test_twins_that_wait_run_once_and_one_that_came_after_the_start_runs_again(monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")  # Or Kimo's own app would become the current one.
    command = [sys.executable, "-c", WORKER, "a", "b", "a", "b", "c", "a", "b"]
    worker = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert worker.returncode == 0, worker.stderr
    assert json.loads(worker.stdout) == ["a", "b", "a", "c"]
