"""The kernel's limits on memory, CPU and disk, and evictions."""

import json
import time

from tests.real_node.pods import in_pod, pod_of, read_cgroup
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of

SMALL_DISK = 3
HOG = "python3 -Sc 'held = [bytearray(b\"x\") * 2**20 for _ in range(700)]'"
SPIN = "sh -c 'while :; do :; done'"


def saved_files(session):
    final_snapshot_of(session).becomes("ready")
    return final_snapshot_files(session)


def cores_used(stack, workload, seconds=10):
    """Return the average CPU of the workload's main container over about that time."""
    began, first = time.monotonic(), int(read_cgroup(stack, workload, "cpu.stat")[1])
    time.sleep(seconds)
    return (int(read_cgroup(stack, workload, "cpu.stat")[1]) - first) / 1e6 / (time.monotonic() - began)


def test_one_process_past_the_memory_limit_is_killed_and_the_session_goes_on(stack):
    session = stack.session()
    assert read_cgroup(stack, session, "memory.max") == [str(512 * 2**20)]
    assert read_cgroup(stack, session, "memory.oom.group") == ["1"]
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


def test_a_session_gets_its_tiers_cpu_and_next_to_none_while_paused(stack):
    session = stack.session()
    # This undoes the guest's SIGSTOP from outside the pod's own processes, as a subverted guest could.
    wake_spinners = "pkill -CONT -f 'while :; do :; [d]one'"
    session.output(f"{SPIN} >/dev/null 2>&1 & {SPIN} >/dev/null 2>&1 &")
    assert read_cgroup(stack, session, "cpu.max") == ["50000", "100000"]
    assert 0.1 < cores_used(stack, session) < 0.55

    session.do("pause")
    status = lambda: pod_of(stack, session)["status"]["containerStatuses"][0]  # noqa: E731
    eventually(lambda: status()["resources"]["limits"]["cpu"] == "10m")
    eventually(lambda: session.usage().get("paused_gib_month"))
    in_pod(stack, session, wake_spinners)
    assert read_cgroup(stack, session, "cpu.max") == ["1000", "100000"]
    assert cores_used(stack, session) < 0.02

    session.do("resume")
    assert session.start("cat /sys/fs/cgroup/cpu.max").becomes("succeeded")["stdout"] == "50000 100000\n"
    assert status()["restartCount"] == 0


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
