"""The two runtimes, for tests that do the work of Kimo's background processes themselves."""

import base64
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from django.apps import apps

from environments.pools.models import Spare, spares
from environments.runtime import current
from environments.runtime.local.workloads import LocalWorkloads
from kimo.celery import app as celery
from kimo.config import builds
from kimo.core import redis
from kimo.core.child_processes import die_with_parent
from kimo.core.scheduling import controllers, scheduler
from kimo.core.scheduling.controllers import registry
from tests.support.api import Node
from tests.support.waiting import eventually


def reconcile(workload, *, porter=True):
    """Reconcile an API object once and then, unless `porter` is false, run the porter's queued tasks."""
    kind = workload.collection.removesuffix("s")
    key, controller = workload["name"] if kind == "node" else workload.id, registry[kind]
    if controller.process == "worker":
        controller.reconcile(key, "test")
    else:
        controllers.enqueue_reconcile(kind, key)
    if porter:
        run_porter_tasks()


def run_due(*names):
    """Run in this thread the reconciles that the tick would queue for these controllers."""
    for name in names:
        for key in scheduler.due_keys(registry[name]):
            controllers.reconcile(name, key)


def run_billing():
    """Run the billing work that is due, and queue the due charges for the courier."""
    run_due("stretch", "invoice")
    registry["node"].apply_deadlines("test")
    for charge_id in scheduler.due_keys(registry["charge"]):
        controllers.enqueue_reconcile("charge", charge_id)


def advance_snapshot(snapshot_id):
    controllers.reconcile("snapshot", snapshot_id)


def run_porter_tasks():
    run_queued("porter")


def run_queued(queue):
    """Run the Celery tasks in that queue, in this thread, until it is empty."""
    while queued := redis.client().rpop(queue):
        message = json.loads(queued)
        celery.tasks[message["headers"]["task"]](*json.loads(base64.b64decode(message["body"]))[0])


def row_of(workload):
    name = workload.collection.removesuffix("s")
    return next(each for each in apps.get_models() if getattr(each, "kind", "") == name).objects.get(
        pk=workload.id
    )


def reconcile_pools():
    run_due("pool")
    for spare in spares():
        controllers.reconcile(spare.pool.kind, spare.pk)
    run_porter_tasks()


def use_runtime(settings, name):
    settings.RUNTIME = name
    settings.DEFAULT_IMAGE, settings.HELPER_IMAGE, settings.GUEST_IMAGE, settings.BUILD_IMAGE = builds.images(
        name
    )


class Runtime:
    def settle(self, workload, status, seconds=30):
        """Reconcile until the object has this status and is no longer due, and return the object."""

        def is_settled():
            reconcile(workload)
            row = row_of(workload)
            if row.state.lower() == "failed" != status.lower() and row.kind != "environment":
                pytest.fail(f"It has failed permanently: {row.reason}")
            assert (row.state, row.due_at) == (status, None), (row.reason, getattr(row, "last_logs", ""))
            return True

        eventually(is_settled, seconds)
        return workload

    def reconcile_until(self, workload, condition):
        return eventually(lambda: reconcile(workload) or condition())

    def session(self, api, definition=None, **body):
        return self.settle(api.session(definition, **body), "running")

    def snapshot(self, session, **body):
        return self.settle(session.snapshot(**body), "ready")

    def template(self, api, state="ready", **definition):
        return self.settle(api.version(**definition), state, seconds=60)

    def output(self, target, command):
        run = target.start(command)
        eventually(lambda: reconcile(target) or reconcile(run) or run["ended_at"])
        assert run["state"] == "succeeded", run.api.read(run.path)
        return run["stdout"]

    def node(self, staff, name=None):
        registry["node"].reconcile(name := name or self.node_name, "test")
        return Node.named(staff, name)

    def fill_pools(self, size):
        """Reconcile the pools until exactly `size` spares exist and all are ready, and return their ids."""
        eventually(
            lambda: (
                reconcile_pools()
                or list(Spare.objects.values_list("state", "due_at")) == [("ready", None)] * size
            ),
            60,
        )
        return set(Spare.objects.values_list("pk", flat=True))

    def leftovers(self, owner_id):
        """Return the pods and other objects that the runtime still has for this owner."""
        workloads = current.workloads()
        return [
            *workloads.list(owner_id),
            *(ref for ref in workloads.list_attachments() if ref.owner.id == owner_id),
        ]

    def pod(self, workload, role="main"):
        return next((pod for pod in current.workloads().list(workload.id) if pod.ref.role == role), None)

    def revisions(self, workload):
        """Return the workspace's revisions on the volume, or None if tests cannot read the volume."""
        return (
            sorted(path.name for path in self.store.glob(f"v1/{workload.id}/[0-9]*")) if self.store else None
        )

    def lose_pod(self, workload, role="main"):
        current.workloads().delete(self.pod(workload, role), force=True)
        eventually(lambda: not self.pod(workload, role))


class LocalRuntime(Runtime):
    name = node_name = "local"

    def __init__(self, home, prefix=(), **settings):
        """Start a node. `prefix` is a command that wraps it, for example to enter a network namespace."""
        home.prepare()
        self.store, self.environ = home.workspaces, {"KIMO_RUNTIME": "local"}
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "kimo", "serve", "node"],
            env=os.environ | {"KIMO_HOME": str(home.path), **settings},
            preexec_fn=die_with_parent(signal.SIGTERM),
        )
        self.workloads = LocalWorkloads(home.node_socket)
        eventually(lambda: self.process.poll() is not None or self.workloads.isolation(), 600)
        assert self.process.returncode is None, "The node has exited"

    def descendants(self):
        return set(psutil.Process(self.process.pid).children(recursive=True))

    def configure(self, settings):
        use_runtime(settings, "local")

    def close(self):
        self.process.terminate()
        self.process.wait()


class KubernetesRuntime(Runtime):
    name, node_name = "kubernetes", "node-1"

    def __init__(self, namespace):
        self.namespace, self.store, self.environ = namespace, namespace.store, namespace.settings()

    def configure(self, settings, kubeconfig=None):
        place = {"kubeconfig": str(kubeconfig or self.namespace.kubeconfig), "namespace": self.namespace.name}
        place["build_namespace"] = self.namespace.build_namespace
        settings.KUBERNETES = settings.KUBERNETES | place
        use_runtime(settings, "kubernetes")

    @contextmanager
    def restricted(self):
        """Enforce Pod Security's `restricted` level meanwhile, in place of the chart's `baseline`."""
        self.namespace.enforce("restricted")
        try:
            yield
        finally:
            self.namespace.enforce("baseline")

    def leftovers(self, owner_id):
        return self.namespace.objects(owner_id)

    def close(self):
        self.namespace.delete()
