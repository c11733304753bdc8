"""The kernel's limits on memory, CPU and disk, and evictions."""

import json

import pytest

from tests.real_node.pods import NodeShell, pod_of
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of

SMALL_DISK = 3
HOG = "python3 -Sc 'held = [bytearray(b\"x\") * 2**20 for _ in range(700)]'"
SPIN = "sh -c 'while :; do :; done'"


def saved_files(session):
    final_snapshot_of(session).becomes("ready")
    return final_snapshot_files(session)


@pytest.fixture
def node_shell(cluster):
    with NodeShell(cluster) as shell:
        yield shell


def cores_used(node_shell, pod):
    """Return the average CPU of the pod's main container over ten seconds, by the node's own clock."""
    sample = "cut -d' ' -f1 /proc/uptime; awk '/^usage_usec/ {print $2}' cpu.stat"
    began, first, ended, last = map(float, node_shell.in_cgroup(pod, f"{sample}; sleep 10; {sample}"))
    return (last - first) / 1e6 / (ended - began)


def test_one_process_past_the_memory_limit_is_killed_and_the_session_goes_on(stack):
    session = stack.session()
    assert session.output("cd /sys/fs/cgroup; cat memory.max memory.oom.group") == f"{512 * 2**20}\n1\n"
    session.output("sleep 1000 >/dev/null 2>&1 &")
    for _ in range(3):
        assert session.start(HOG, timeout_ms=600_000).becomes("failed")["reason"] == "oom"
    # The kernel can drop the pages of files, so they must not count.
    session.start("head -c 700m /dev/zero >large; cat large >/dev/null", timeout_ms=600_000).becomes(
        "succeeded"
    )
    assert (session.output("pgrep -cxf 'sleep 1000'"), session["state"]) == ("1\n", "running")


def test_a_session_that_the_kernel_kills_ends_with_oom_and_keeps_its_files(stack):
    session = stack.session({"command": f"until [ -e work ]; do sleep 1; done; sleep 5; {HOG}"})
    session.output("echo mine >work")
    assert session.becomes("failed")["state_reason"] == "oom"
    assert saved_files(session) == {"work": b"mine\n"}


def test_a_session_gets_its_tiers_cpu_and_next_to_none_while_paused(stack, node_shell):
    session = stack.session()
    pod = pod_of(stack, session)
    session.output(f"{SPIN} >/dev/null 2>&1 & {SPIN} >/dev/null 2>&1 &")
    assert 0.2 < cores_used(node_shell, pod) < 0.55

    session.do("pause")
    eventually(lambda: session.usage().get("paused_gib_month"))
    assert node_shell.in_cgroup(pod, "cat cpu.max") == ["1000", "100000"]
    node_shell.in_cgroup(pod, "kill -CONT $(cat cgroup.procs)")  # A subverted guest could do this.
    assert 0.005 < cores_used(node_shell, pod) < 0.02

    session.do("resume")
    assert session.start("cat /sys/fs/cgroup/cpu.max").becomes("succeeded")["stdout"] == "50000 100000\n"
    assert pod_of(stack, session)["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_session_past_its_disk_is_stopped_whether_it_fills_its_root_or_its_workspace(stack):
    for path in ("/tmp/large", "large"):
        session = stack.session(tier=SMALL_DISK)
        session.start(f"echo mine >work; head -c 80m /dev/zero >{path}; sleep 1000", timeout_ms=900_000)
        assert session.becomes("stopped")["state_reason"] == "policy_violation"
        assert "more disk" in session["state_detail"]
        assert saved_files(session)["work"] == b"mine\n"


def evict(stack, workload):
    name = pod_of(stack, workload)["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{stack.namespace.name}/pods/{name}/eviction"
    stack.namespace.kubectl("create", f"--raw={path}", "-f-", stdin=json.dumps(eviction))


def test_an_evicted_session_keeps_its_files_and_an_evicted_environment_comes_back(stack):
    session = stack.session()
    session.output("echo mine >work")
    evict(stack, session)
    assert session.becomes("stopped")["state_reason"] == "host_maintenance"
    assert saved_files(session) == {"work": b"mine\n"}

    environment = stack.environment().becomes("active")
    boot = stack.request(environment).json()["boot"]
    stack.request(environment, "/file?name=work", "PUT", content="mine")
    evict(stack, environment)
    eventually(lambda: stack.request(environment).json()["boot"] != boot)
    assert stack.request(environment, "/file?name=work").text == "mine"


def test_the_kubelets_figures_show_what_a_session_uses(stack):
    session = stack.session()
    load = "held = bytearray(b'x') * 100 * 2**20\nwhile True: pass"
    session.output(f'head -c 30m /dev/zero >large; python3 -Sc "{load}" >/dev/null 2>&1 &')

    def shows_load():
        latest = stack.api.read(f"{session.path}/resources")["latest"]
        assert 0.1 < latest["cpu"] < 0.7, latest
        assert 100 * 2**20 < latest["memory_bytes"] < 250 * 2**20, latest
        assert 30 * 2**20 <= latest["disk_bytes"] < 60 * 2**20, latest
        return True

    eventually(shows_load)
