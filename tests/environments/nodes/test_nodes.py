"""Tests of nodes. The tests run each reconcile themselves."""

import json

import pytest
from django.utils import timezone

from environments.nodes.models import Node
from environments.pools.models import Spare
from environments.runtime import current
from kimo.core.scheduling.controllers import registry
from tests.support.api import expect, status_and_code
from tests.support.needs import on_kubernetes, on_local
from tests.support.runtimes import reconcile, row_of
from tests.support.waiting import later
from tests.support.workspace_files import final_snapshot_of

CONFLICT = (409, "invalid_state_transition")


@pytest.fixture
def node(staff, runtime, request):
    if runtime.name == "kubernetes":
        request.getfixturevalue("stand_in")
    yield runtime.node(staff)
    for host in current.nodes().list(runtime.node_name):
        current.nodes().cordon(host, cordoned=False)


def test_a_cordon_blocks_new_workloads_and_leaves_running_workloads_alone(api, runtime, node):
    assert (node.states(), node["cpu"] >= 1, node["memory_mib"] > 100) == (
        ["provisioning", "ready"],
        True,
        True,
    )
    pooled = api.create("templates", name="pooled", pool_size=1)["name"]
    runtime.fill_pools(1)
    session = runtime.session(api)

    assert node.do("cordon")["state"] == "cordoned"
    refused, environment = api.session(template=pooled), api.environment()
    assert (*refused.ending(), Spare.objects.get().state) == ("failed", "capacity_unavailable", "dropped")
    runtime.reconcile_until(environment, lambda: "No node can take" in environment["reason"])
    assert runtime.settle(session.start("true"), "succeeded")
    node.do("cordon", 409), node.do("retire", 409), node.do("uncordon")
    runtime.settle(environment, "active")


def test_a_drain_gives_notice_and_ends_each_kind_at_its_deadline(api, staff, runtime, node):
    work = api.session(preemptible=True), api.session(), api.environment(), api.instance()
    for each in work:
        reconcile(each)
    states = ("running", "running", "active", "Running")
    preemptible, regular, environment, instance = map(runtime.settle, work, states)

    def states_after(seconds):
        with later(seconds):
            for each in (node, *work):
                reconcile(each)
        return [each[each.state_field] for each in work]

    node.do("drain", notice_s=10), states_after(0), node.do("uncordon"), states_after(0)
    assert (states_after(11), preemptible["evict_at"]) == (list(states), None)

    node.do("drain", deadline_s=50, notice_s="30s")
    assert states_after(0) == states_after(1) == list(states)
    notices = api.all("events", type="session.drain_notice")
    assert [event["data"]["id"] for event in notices] == [preemptible.id] * 2
    assert notices[0]["data"]["evict_at"][:19] == preemptible["evict_at"][:19] == node["notice_until"][:19]
    assert states_after(31) == ["stopping", *states[1:]]
    assert states_after(51)[1:] == ["stopping", "starting", "Failed"]
    assert {preemptible["state_reason"], regular["state_reason"]} == {"host_maintenance"}
    assert "drained" in instance["reason"]
    assert "drained" in environment.trace()[-1]["reason"]
    runtime.reconcile_until(node, lambda: states_after(0) and node["state"] == "maintenance")

    assert node.do("retire")["state"] == "retired"
    node.do("uncordon", 409), reconcile(node)
    assert (len(staff.all("nodes")), current.nodes().list(node["name"])[0].cordoned) == (1, True)
    assert staff.all("events", type="node.retired")
    assert not api.all("events", type="node.*")

    current.nodes().cordon(current.nodes().list(node["name"])[0], cordoned=False)
    assert runtime.node(staff).id != node.id
    assert [each["state"] for each in staff.all("nodes")] == ["ready", "retired"]


@on_kubernetes
def test_node_state_follows_its_ready_condition_and_kubectl_cordon(staff, runtime, stand_in):
    kubectl, name = stand_in.kubectl, "paper"

    def report(ready):
        status = {
            "status": {"conditions": [{"type": "Ready", "status": ready, "message": "As the test says"}]}
        }
        kubectl("patch", "node", name, "--subresource=status", "-p", json.dumps(status))
        return runtime.node(staff, name)["state"]

    # The node has no capacity, so that nothing is scheduled on it.
    kubectl(
        "create", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
    )
    try:
        node = runtime.node(staff, name)
        assert [node["state"], report("True"), report("False"), report("True")] == [
            *("provisioning", "ready", "unhealthy", "ready")
        ]
        kubectl("cordon", name)
        assert [report("True"), report("Unknown"), report("True")] == ["cordoned", "unhealthy", "cordoned"]
        kubectl("uncordon", name)
        assert [report("True"), report("False"), node["problem"]] == [
            "ready",
            "unhealthy",
            "As the test says",
        ]
        assert status_and_code(staff.post(f"{node.path}:cordon")) == CONFLICT
        node.do("drain")
        assert [report("False"), report("True"), node.do("uncordon")["state"]] == ["maintenance"] * 2 + [
            "ready"
        ]
    finally:
        kubectl("delete", "node", name)
    assert list(registry["node"].find_drifted([])).count(name) == 1
    reconcile(node)
    assert node.states()[-3:] == ["ready", "unhealthy", "retired"]


def test_a_stale_node_problem_ends_no_session(api, runtime, node):
    session = runtime.session(api)
    Node.objects.update(state="unhealthy", problem="Before an outage", problem_since=timezone.now())
    with later(60):
        reconcile(session)
    assert session["state"] == "running"

    reconcile(node), node.do("cordon"), runtime.lose_pod(session)
    runtime.reconcile_until(session, lambda: session.ending() == ("stopped", "host_maintenance"))
    node.do("uncordon"), reconcile(node)  # Saving its files takes a pod.
    assert final_snapshot_of(runtime.settle(session, "stopped"))["state"] == "ready"


@on_local
def test_a_cordon_requested_during_an_outage_is_applied_afterwards(staff, runtime, node, settings, tmp_path):
    socket, settings.NODE_SOCKET = settings.NODE_SOCKET, tmp_path / "absent"
    current.workloads.cache_clear()
    assert expect(staff.post("nodes/local:cordon"), 200)["state"] == "cordoned"
    settings.NODE_SOCKET = socket
    current.workloads.cache_clear()
    assert not current.nodes().list()[0].cordoned
    assert runtime.settle(node, "cordoned")
    assert current.nodes().list()[0].cordoned


@on_kubernetes
def test_pods_do_not_wait_on_a_node_that_has_left_the_cluster(api, staff, runtime, stand_in, settings):
    settings.FORCE_DELETE_AFTER_S = 0
    with stand_in.with_node("leaving"):
        stand_in.kubectl("cordon", "node-1")
        node = runtime.node(staff, "leaving")
        environment = runtime.settle(api.environment({"stop_grace_s": 1}), "active")
    reconcile(node)
    assert runtime.pod(environment).terminating_since
    runtime.settle(environment, "active")
    assert (node["state"], runtime.pod(environment).node) == ("retired", "node-1")


def test_a_restart_is_refused_until_a_retired_node_is_readmitted(api, staff, runtime, node):
    instance, environment = (
        runtime.settle(api.instance(), "Running"),
        runtime.settle(api.environment(), "active"),
    )
    ended = api.session(final_snapshot=False)
    ended.delete(), runtime.reconcile_until(ended, lambda: row_of(ended).due_at is None)
    node.do("cordon"), node.do("readmit", 409)
    refusals = [api.post(f"{each.path}:restart") for each in (instance, environment)]
    for response in (*refusals, api.post("sessions", json={"restart_of": ended.id})):
        assert "uncordon or readmit a node" in expect(response, 409)["error"]["message"]
    assert (row_of(instance).generation, environment["status"], len(api.all("sessions"))) == (1, "active", 1)

    Node.objects.update(state="maintenance")
    node.do("retire"), node.do("readmit"), reconcile(node)
    assert node.states()[-3:] == ["retired", "provisioning", "ready"]
    assert (len(staff.all("nodes")), current.nodes().list(node["name"])[0].cordoned) == (1, False)
    environment.do("restart"), runtime.settle(environment, "active")


def test_a_node_that_has_left_or_has_come_back_is_not_readmitted(staff, runtime, node):
    Node.objects.update(state="retired", uid="gone")
    assert "has left the cluster" in node.do("readmit", 409)["error"]["message"]
    assert runtime.node(staff).id != node.id
    assert "newer node" in node.do("readmit", 409)["error"]["message"]
