"""End-to-end tests on two stand-in nodes. The second kills one process when out of memory, like cgroup v1."""

from tests.support.api import Node
from tests.support.needs import only_kubernetes
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of

MEMORY_HOG = "python3 -Sc 'import time; held = b\"x\" * 80 * 2**20; time.sleep(30)'"


def node_of(workload):
    return workload.pods()[0]["node"]


@only_kubernetes
def test_a_drain_moves_workloads_to_the_other_node_and_its_failure_ends_sessions(stack, stand_in):
    api = stack.api
    session, environment = api.session(preemptible=True), stack.environment()
    assert node_of(session.becomes("running")) == node_of(environment.becomes("active")) == "node-1"
    environment.output("echo moved >note")
    with stand_in.with_node("node-2", oom_kills="process"):
        first, second = Node.named(api, "node-1"), Node.named(api, "node-2").becomes("ready")
        first.do("drain", notice_s=1)
        running, paused, small = api.session(), api.session(), api.session(tier=4)
        assert session.becomes("stopped")["state_reason"] == "host_maintenance"
        assert [event["type"] for event in api.all("events", subject=session.id)][1:3] == [
            *("session.stopping", "session.drain_notice")
        ]
        first.becomes("maintenance")
        assert environment.output("cat note") == "moved\n"
        assert {node_of(each.becomes("running")) for each in (running, paused, small)} == {
            node_of(environment),
            "node-2",
        }

        result = small.run(MEMORY_HOG)
        assert (result["state"], result["reason"], small.output("echo mine >work; echo alive")) == (
            "failed",
            "oom",
            "alive\n",
        )
        first.do("uncordon")
        for each in api.all(
            "environments", status="active"
        ):  # Moving an environment off a dead node is slow, and is tested separately.
            api.post(f"environments/{each['id']}:suspend")
        eventually(lambda: {pod["kind"] for pod in api.all("pods", helpers=True)} == {"session", "disk"})
        run = running.start("echo so far; sleep 100")
        eventually(lambda: run["stdout"])
        paused.do("pause")

        stand_in.kill("node-2")
        for each in (running, paused, small):
            assert each.becomes("failed", 60)["state_reason"] == "host_failure"
        assert paused.states()[-3:] == ["paused", "stopping", "failed"]
        assert (run["state"], run["stdout"], second["state"]) == ("cancelled", "so far\n", "unhealthy")
        assert node_of(stack.session()) == "node-1"
        final_snapshot_of(small).becomes("ready", 120)
        assert final_snapshot_files(small) == {"work": b"mine\n"}
    second.becomes("retired")
    stack.namespace.kubectl("delete", "pods", "--field-selector=spec.nodeName=node-2", "--force")
