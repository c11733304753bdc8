"""A story for each kind of workload."""

import json
import re
import socket

from tests.real_node.pods import in_pod, pod_of, recording_pods
from tests.support.api import APP, expect
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of, snapshot_files

SAVES_ON_SIGTERM = """import signal, sys, time
def save(*_):
    time.sleep(0.5)
    open("saved", "w").write("in time")
    sys.exit()
signal.signal(signal.SIGTERM, save)
import runpy; runpy.run_path("app.py", run_name="__main__")
"""


def test_an_environment_saves_as_it_is_suspended_and_wakes_with_its_files(stack):
    files = APP["files"] | {
        "main.py": SAVES_ON_SIGTERM,
        "start.sh": "#!/bin/sh\npython3 -S main.py\necho end",
    }
    environment = stack.environment({"command": "./start.sh", "files": files}).becomes("active")
    first = stack.request(environment).json()["boot"]
    assert environment.output("whoami; echo note >note") == "user\n"
    eventually(lambda: f"Listening as {first}" in stack.api.read(f"{environment.path}/logs")["logs"])

    environment.do("suspend")
    eventually(lambda: not environment.pods())
    assert stack.request(environment, "/file?name=saved", timeout=180).text == "in time"
    assert stack.request(environment, "/file?name=note").text == "note\n"
    assert stack.request(environment).json()["boot"] != first
    assert environment.states() == ["starting", "active", "suspended", "starting", "active"]
    environment.delete()
    eventually(lambda: not stack.leftovers(environment.id))


def test_a_tcp_challenge_is_solved_through_its_node_port_and_entered_by_its_organiser(stack):
    instance = stack.api.instance(template="demo-tcp").becomes("Running")
    host, _, port = instance["endpoint"].rpartition(":")
    with eventually(lambda: socket.create_connection((host, port), timeout=60)) as shop:
        shop.sendall(b"1 flag\n-500 apple\n1 flag\n")
        shop.shutdown(socket.SHUT_WR)
        assert re.search(r"flag\{\w+\}", shop.makefile().read())[0] == instance["flag"]

    assert in_pod(stack, instance, "ls -A /kimo/debug") == ""
    assert instance.start("echo $FLAG").becomes("succeeded")["stdout"] == f"{instance['flag']}\n"
    (packer,) = pod_of(stack, instance)["status"]["ephemeralContainerStatuses"]
    assert packer["state"]["terminated"]["exitCode"] == 0
    instance.delete()
    eventually(lambda: not stack.leftovers(instance.id))


def test_a_session_runs_commands_and_its_snapshot_and_its_volume_outlive_it(stack):
    volume = stack.api.volume().becomes("available")
    session = stack.session({"files": {"given": "by the template"}}, volume_id=volume.id)
    assert session.output("whoami; echo $HOME; echo kept >$VOLUME/a; echo made >b") == "user\n/workspace\n"
    expect(stack.api.put(session.file("c"), content="put"), 200)
    snapshot = session.snapshot().becomes("ready")
    assert snapshot_files(snapshot) == {"given": b"by the template", "b": b"made\n", "c": b"put"}

    session.output("rm given c")
    expect(stack.api.delete(session.path, params={"final_snapshot": True}), 200)
    final_snapshot_of(session.becomes("stopped")).becomes("ready")
    assert final_snapshot_files(session) == {"b": b"made\n"}
    eventually(lambda: not stack.leftovers(session.id))

    restored = stack.session(snapshot_id=snapshot.id, volume_id=volume.becomes("available").id)
    assert restored.output("cat $VOLUME/a b c") == "kept\nmade\nput"


def test_twenty_sessions_on_the_smallest_tier_all_start(stack):
    template = stack.api.create("templates", name="smallest", tier=1)["name"]
    for number in range(20):
        session = stack.session(template=template)
        assert session.output(f"echo {number}; pgrep -c kimo-guest") == f"{number}\n1\n"
        session.delete()


def test_the_early_pass_comes_before_the_kubelets_probe_which_then_agrees(stack):
    with recording_pods(stack) as history:
        environment = stack.environment({"readiness": {"path": "/health", "period_s": 30}}).becomes("active")
        assert stack.request(environment).is_success
        eventually(lambda: pod_of(stack, environment)["status"]["containerStatuses"][0]["ready"])
    # The annotation makes the kubelet probe at once, so only the pod's history shows which came first.
    uid = pod_of(stack, environment)["metadata"]["uid"]
    versions = (pod for pod in history if pod["metadata"]["uid"] == uid)
    passed = [pod for pod in versions if pod["metadata"]["annotations"]["kimo.dev/early-pass"] != "none"]
    verdicts = [pod["status"]["containerStatuses"][0]["ready"] for pod in passed]
    assert (verdicts[0], verdicts[-1]) == (False, True)
    assert environment.states() == ["starting", "active"]


def test_a_stalled_pod_quotes_the_kubelets_warning(stack):
    volume = stack.api.volume().becomes("available")
    (claim,) = stack.namespace.get("pvc", f"-lkimo.dev/owner={volume.id}")
    (disk,) = stack.namespace.get("pv", f"--field-selector=metadata.name={claim['spec']['volumeName']}")
    # The same claim is bound anew, to a volume whose folder the node does not have.
    stack.namespace.kubectl("delete", "pvc", claim["metadata"]["name"])
    del disk["spec"]["claimRef"]
    disk["metadata"], disk["spec"]["local"] = {"name": volume.id}, {"path": "/srv/missing"}
    claim["metadata"] = {key: claim["metadata"][key] for key in ("name", "labels")}
    claim["spec"]["volumeName"] = volume.id
    stack.namespace.kubectl("create", "-f-", stdin=json.dumps(disk) + json.dumps(claim))
    session = stack.api.session(volume_id=volume.id)
    eventually(lambda: "FailedMount" in session["state_detail"])
    assert "/srv/missing" in session["state_detail"]
