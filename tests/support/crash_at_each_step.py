"""Starts environments, each in a process that is killed one step later than the one before.

A step is a write to PostgreSQL, a commit, a call to Redis, or a change in the runtime.
"""

# ruff: noqa: E402
import itertools
import os
import signal
import sys

import django

django.setup()

from django.db import connection
from django.db.backends.base.base import BaseDatabaseWrapper

from environments.kinds.workspaces import lifecycle, timers
from environments.kinds.workspaces.reconciler import reconcile
from environments.runtime import current
from kimo.core.scheduling import controllers
from projects.models import Project
from tests.support.waiting import eventually


def start(template, fatal_step):
    """Start an environment, and kill this process just before step number `fatal_step`."""
    steps, workloads = itertools.count(1), current.workloads()

    def step():
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def count(owner, name):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: step() or real(*args, **kwargs))

    def count_writes(execute, sql, *rest):
        return (None if sql.startswith("SELECT") else step()) or execute(sql, *rest)

    for name in ("create", "delete", "release"):
        count(workloads, name)
    if hasattr(workloads, "client"):
        count(workloads, "_apply")
    (
        count(BaseDatabaseWrapper, "commit"),
        count(timers, "extend"),
        count(controllers.reconcile, "apply_async"),
    )
    with connection.execute_wrapper(count_writes):
        environment = lifecycle.create(Project.objects.get(), template, actor="test")
        for is_reached in (lambda pod: pod.ended, lambda pod: pod.serving):
            reconcile(environment.pk, "test")
            eventually(lambda reached=is_reached: any(map(reached, workloads.list(environment.pk))), 90)
        reconcile(environment.pk, "test")


children = []
for fatal_step in range(1, int(sys.argv[2]) + 1):
    if not (pid := os.fork()):
        start(sys.argv[1], fatal_step)
        os._exit(0)
    children.append(pid)
print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children))
