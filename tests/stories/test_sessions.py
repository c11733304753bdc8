"""End-to-end tests of sessions."""

import psutil

from tests.support.api import APP, COUNT_SLEEP_PROCESSES, expect, status_and_code
from tests.support.needs import only_kubernetes, only_local
from tests.support.waiting import eventually, throughout

COUNTER = """import os, time
secret, count = os.urandom(8).hex(), 0
while True:
    count += 1
    if count % 100000 == 0:
        open("draft", "w").write(f"{secret} {count}")
        os.replace("draft", "state")
"""


def find_process(word):
    return next(each for each in psutil.process_iter(["cmdline"]) if word in (each.info["cmdline"] or []))


def test_a_paused_daemon_uses_no_cpu_and_goes_on_with_its_memory(stack):
    session = stack.session({"files": {"counter.py": COUNTER}})
    session.output(f"python3 -S counter.py {session.id} &")
    secret = eventually(lambda: session.output("cat state").split()[0])
    running, daemon = session.start("sleep 100").becomes("running"), find_process(session.id)
    eventually(lambda: session.output(COUNT_SLEEP_PROCESSES) == "1\n")

    assert session.do("pause")["state"] == "paused"
    assert (running["state"], running["reason"]) == ("cancelled", "session_ended")
    stack.api.read(session.path, wait=30)
    used = daemon.cpu_times()
    throughout(lambda: daemon.cpu_times() == used, 1)
    assert cpu_limit(stack, session) in (None, "10m")
    queued = session.start(f"cat state; echo; {COUNT_SLEEP_PROCESSES}")
    assert queued["state"] == "queued"

    assert session.do("resume")["state"] == "running"
    _, count, sleepers = queued.becomes("succeeded")["stdout"].split()
    assert sleepers == "0"
    eventually(lambda: int(session.output("cat state").removeprefix(secret)) > int(count))
    assert cpu_limit(stack, session) in (None, "100m")
    session.do("pause"), session.delete()
    assert session.becomes("stopped").states()[2:] == [
        "running",
        "paused",
        "running",
        "paused",
        "stopping",
        "stopped",
    ]
    eventually(lambda: not (stack.leftovers(session.id) or daemon.is_running()))


def cpu_limit(stack, session):
    if stack.namespace:
        (pod,) = stack.namespace.get("pods", f"-lkimo.dev/owner={session.id}")
        return pod["spec"]["containers"][0]["resources"]["limits"]["cpu"]
    return None


def test_exceeding_the_disk_or_killing_the_guest_ends_a_session_with_the_reason(stack):
    causes = {
        "head -c 260m /dev/zero >large; sleep 30": ("stopped", "policy_violation", "more disk"),
        "kill -9 $PPID; sleep 30": ("failed", "guest_panic", "guest died"),
    }
    sessions = [stack.api.session(each) for each in (None, {"user": 0})]  # Only root can kill the guest.
    runs = [session.start(command) for session, command in zip(sessions, causes, strict=True)]
    for session, run, (state, reason, words) in zip(sessions, runs, causes.values(), strict=True):
        assert (session.becomes(state)["state_reason"], words in session["state_detail"]) == (reason, True)
        assert (run["state"], run["reason"], reason in run["detail"]) == ("cancelled", "session_ended", True)
        eventually(lambda session=session: not stack.leftovers(session.id))


def test_a_running_commands_log_is_read_and_an_instance_is_held_to_its_disk_too(stack):
    instance = stack.api.instance({"command": "head -c 260m /dev/zero >large; exec python3 -S app.py"})
    session = stack.session({"command": "echo token is $TOKEN; sleep 100"}, secret_env={"TOKEN": "hush"})
    eventually(lambda: stack.api.read(f"{session.path}/logs")["logs"] == "token is [secret]\n")
    first = eventually(instance.pods)[0]["uid"]
    eventually(lambda: {pod["uid"] for pod in instance.pods()} - {first})


def test_a_command_that_exits_at_once_is_not_blamed_on_the_guest(stack):
    for session in [stack.api.session({"command": f"echo boom; sleep 0.0{n}; exit 2"}) for n in (0, 2, 5, 9)]:
        assert (session.becomes("failed")["state_detail"], session["last_logs"]) == (
            *("The command exited with code 2", "boom\n"),
        )


def test_a_sessions_ports_are_private_and_traffic_keeps_it_from_idling(stack):
    session = stack.session(APP, idle_timeout_s=3)
    key = {"Kimo-Token": stack.api.key}
    assert stack.request(session.url).status_code == 401
    throughout(lambda: stack.request(session.url, headers=key).status_code == 200, 4)
    login = stack.request(session.url, session.do("login")["url"].partition(str(stack.port))[2])
    assert stack.request(
        session.url, headers={"Cookie": login.headers["Set-Cookie"].split(";")[0]}
    ).is_success

    url = session.url
    session.do("pause")
    eventually(lambda: "paused" in stack.request(url, headers=key).text)
    session.do("resume")
    eventually(lambda: stack.request(url, headers=key).status_code == 200)
    assert session.becomes("stopped")["state_reason"] == "idle_timeout"
    assert status_and_code(stack.request(url, headers=key)) == (404, "not_found")


def test_a_warm_session_is_running_on_creation_and_a_volume_outlives_its_session(stack):
    template, volume = stack.api.create("templates", name="warm", pool_size=1), stack.api.volume()
    eventually(lambda: stack.api.read(f"templates/{template['id']}")["spares"])
    warm = stack.api.create("sessions", template="warm", env={"A": "1"}, secret_env={"B": "2"})
    assert (warm["state"], warm["start"]) == ("running", "warm")
    run = stack.api.create(f"sessions/{warm['id']}/runs?wait=30", command="echo $A$B")
    assert run["stdout"] == "12\n"

    first = stack.session(template="warm", volume_id=volume.becomes("available").id)
    first.output("echo ran >$VOLUME/a; echo lost >b")
    expect(stack.api.put(first.file("b"), content="put\n", params={"at": "volume"}), 200)
    assert (first["start"], volume["state"], volume["session_id"]) == ("cold", "attached", first.id)
    assert expect(stack.api.delete(first.path, params={"wait": 30}), 200)["state"] == "stopped"
    second = stack.api.session(restart_of=first.id)
    assert second.output("cat $VOLUME/a $VOLUME/b; ls") == "ran\nput\n"


@only_local
def test_killing_the_local_node_fails_its_sessions_with_host_failure(stack):
    running, paused = stack.session(), stack.session()
    paused.do("pause")
    stack.kill("node")
    assert (
        running.becomes("failed")["state_reason"]
        == paused.becomes("failed")["state_reason"]
        == "host_failure"
    )
    assert paused.states()[-3:] == ["paused", "stopping", "failed"]


@only_kubernetes
def test_an_outage_of_the_api_server_ends_no_session(stack):
    session = stack.session()
    with stack.proxy.failing("error"):
        eventually(lambda: not stack.is_ready())
        throughout(lambda: session.output("echo here") == "here\n", 2)
    eventually(stack.is_ready)
    assert (session.output("echo still"), session.states()[-1]) == ("still\n", "running")
