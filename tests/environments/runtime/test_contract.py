"""Tests of the behaviour that both runtimes must share."""

import asyncio
import json
from contextlib import aclosing, closing

import httpx
import pytest
from django.conf import settings as django_settings
from msgspec.structs import replace

from environments.controller.guests import BUNDLE_MISSING
from environments.runtime import current
from environments.runtime.passwd import DEFAULT_PASSWD
from environments.runtime.pod import Phase
from environments.runtime.spec import Limits, Owner, PodPort, PodRef, PodSpec, Probe
from environments.runtime.storage import workspace
from environments.runtime.workloads import ExecResult
from kimo.core.db.ids import new_id
from tests.support.api import LOOPBACK_OPTIONS
from tests.support.needs import needs_containers, on_kubernetes
from tests.support.waiting import SLOWNESS, eventually, run_concurrently

SERVER = ("sh", "-c", 'exec python3 -m http.server --bind "$HOST" "$PORT"')
CPU = min(0.1 * SLOWNESS, 1)


@pytest.fixture
def workloads(runtime):
    return current.workloads()


@pytest.fixture
def owner():
    return Owner("test", new_id("tst"), "prj-1")


def spec(owner, *command, **fields):
    defaults = {
        "ref": PodRef(owner, generation=1),
        "image": django_settings.DEFAULT_IMAGE,
        "limits": Limits(CPU, 256, 64),
        "grace_s": 1,
        "image_passwd": DEFAULT_PASSWD,
    }
    return PodSpec(command=command or ("sleep", "600"), **defaults | fields)


def wait_for_pod(ref, condition):
    pods = lambda: current.workloads().list(ref.owner.id)  # noqa: E731
    return eventually(lambda: next(pod for pod in pods() if pod.ref == ref and condition(pod)))


def run(job, phase=Phase.SUCCEEDED):
    """Run a pod to its end, and return its output."""
    workloads = current.workloads()
    workloads.create(replace(job, restart=False))
    pod = wait_for_pod(job.ref, lambda pod: pod.ended)
    output = workloads.logs(pod, 1000)
    assert pod.phase == phase, output
    workloads.delete(pod, force=True)
    eventually(lambda: job.ref not in [pod.ref for pod in workloads.list(job.ref.owner.id)])
    return output


def in_workspace(owner, script, revision=1):
    return run(spec(owner, "sh", "-ec", script, mounts=(workspace(owner.id, revision),)))


def test_a_pod_is_ready_when_its_port_answers(workloads, owner):
    pod_spec = spec(owner, *SERVER, ports=(PodPort("web", 8000),), probe=Probe("web", "/"))
    workloads.create(pod_spec)
    pod = wait_for_pod(pod_spec.ref, lambda pod: pod.serving)
    assert httpx.get(f"http://{pod.ip}:{pod.ports['web']}/", **LOOPBACK_OPTIONS).status_code == 200
    assert (pod.restarts, pod.phase, bool(pod.node)) == (0, Phase.RUNNING, True)
    assert workloads.list("tst-other") == []


def test_readiness_is_lost_and_regained_without_a_restart(workloads, owner):
    command = ("sh", "-c", 'cd /tmp; touch ok; exec "$@"', "-", *SERVER)
    probe = Probe("web", "/ok", 1, 1)
    pod_spec = spec(owner, *command, ports=(PodPort("web", 8080),), probe=probe, allows_exec=True)
    workloads.create(pod_spec)
    pod = wait_for_pod(pod_spec.ref, lambda pod: pod.ready)
    for program, ready in (("rm", False), ("touch", True)):
        assert workloads.execute(pod, [program, "/tmp/ok"], "").succeeded
        assert wait_for_pod(pod_spec.ref, lambda pod, ready=ready: pod.ready is ready).restarts == 0


def test_concurrent_creates_make_one_pod(workloads, owner):
    assert run_concurrently(*[lambda: workloads.create(spec(owner, secret_env={"A": "b"}))] * 5) == [None] * 5
    workloads.create(spec(owner, ref=PodRef(owner, generation=2)))
    assert [pod.ref.generation for pod in workloads.list()] == [1]


def test_a_late_delete_does_not_hit_the_next_pod(workloads, owner):
    pod_spec = spec(owner)
    workloads.create(pod_spec)
    first = wait_for_pod(pod_spec.ref, lambda pod: pod.ready)
    workloads.delete(first)
    eventually(lambda: not workloads.list())
    workloads.delete(first)
    workloads.create(pod_spec)
    workloads.delete(first, force=True)
    (second,) = workloads.list()
    assert second.uid != first.uid
    assert not second.ended_or_terminating


def test_a_command_gets_sigterm_and_then_its_grace_period(workloads, owner):
    script = "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done"
    pod_spec = spec(owner, "sh", "-c", script, grace_s=2 + SLOWNESS)
    workloads.create(pod_spec)
    pod = wait_for_pod(pod_spec.ref, lambda pod: "up" in workloads.logs(pod, 9))
    workloads.delete(pod)
    assert wait_for_pod(pod_spec.ref, lambda pod: "asked" in workloads.logs(pod, 9)).terminating_since
    eventually(lambda: not workloads.list())


def test_a_crash_loop_keeps_its_exit_code_and_output(workloads, owner):
    pod_spec = spec(owner, "sh", "-c", "echo first; echo broken >/dev/stderr; exit 3")
    workloads.create(pod_spec)
    pod = wait_for_pod(pod_spec.ref, lambda pod: pod.reason == "CrashLoopBackOff")
    assert (pod.crash_looping, pod.exit_code, pod.ended_or_terminating) == (True, 3, False)
    assert workloads.logs(pod, 1) == "broken\n"


def follow(pod, lines=None, after=0, count=100):
    async def collect():
        found = []
        async with aclosing(current.workloads().follow_logs(pod, "", lines, after)) as batches:
            async for batch in batches:
                if len(found := found + batch) >= count:
                    break
        return found[:count]

    return asyncio.run(collect())


def test_a_followed_log_ends_with_its_pod_and_resumes_at_any_cursor(workloads, owner):
    workloads.create(pod_spec := spec(owner, "printf", r"same\nsame\n\nunfinished", restart=False))
    pod = wait_for_pod(pod_spec.ref, lambda pod: pod.ended)
    lines = follow(pod)
    assert [text for _, text in lines] == [b"same", b"same", b"", b"unfinished"]
    assert [follow(pod, after=cursor) for cursor, _ in lines] == [lines[1:], lines[2:], lines[3:], []]
    assert follow(pod, lines=2) == lines[2:]
    workloads.delete(pod, force=True)
    eventually(lambda: not workloads.list())
    assert follow(pod) == []


def test_a_followed_log_has_the_run_before_a_restart(workloads, owner):
    script = "if [ -e ran ]; then echo second; sleep 600; else touch ran; echo first; fi"
    workloads.create(pod_spec := spec(owner, "sh", "-c", script, scratch={}))
    pod = wait_for_pod(pod_spec.ref, lambda pod: pod.restarts and "second" in workloads.logs(pod, 9))
    assert [text for _, text in follow(pod, count=2)] == [b"first", b"second"]


@on_kubernetes
def test_following_a_silent_log_times_out(workloads, owner, monkeypatch):
    monkeypatch.setattr("environments.runtime.kubernetes.client.LOG_SILENCE_S", 1)
    workloads.create(pod_spec := spec(owner, "sh", "-c", "echo up; printf half; sleep 100"))
    pod = wait_for_pod(pod_spec.ref, lambda pod: "up" in workloads.logs(pod, 9))
    assert [text for _, text in follow(pod)] == [b"up"]


def test_an_out_of_memory_kill_is_reported(workloads, owner):
    greedy = "import time; held = b'x' * 120 * 2**20; time.sleep(20)"
    pod_spec = spec(owner, "python3", "-c", greedy, limits=Limits(CPU, 48, 64), restart=False)
    workloads.create(pod_spec)
    assert "out of memory" in wait_for_pod(pod_spec.ref, lambda pod: pod.ended).describe_status()


def test_an_unschedulable_cpu_request_is_reported(workloads, owner):
    pod_spec = spec(owner, limits=Limits(1000, 64, 64))
    workloads.create(pod_spec)
    assert (
        "Insufficient cpu"
        in wait_for_pod(pod_spec.ref, lambda pod: pod.reason == "Unschedulable").describe_status()
    )


@needs_containers
def test_arguments_and_env_arrive_verbatim_and_kimos_env_does_not_leak(workloads, owner):
    special_text = "$(HOME) $$ $HOME `id` 'a' \"b\" \\n\né"
    show = "import json, os, sys; print(json.dumps([sys.argv[1], dict(os.environ), os.getuid()]))"
    job = spec(
        owner,
        "python3",
        "-c",
        show,
        special_text,
        env={"A": special_text, "B": "plain"},
        secret_env={"B": special_text},
    )
    argument, env, uid = json.loads(run(job))
    assert argument == env["A"] == env["B"] == special_text
    assert not [name for name in env if name.startswith(("KIMO", "DJANGO", "KUBECONFIG", "PYTEST"))]
    assert uid != 0


def test_the_watch_reports_a_pods_readiness_and_deletion(workloads, owner):
    with closing(workloads.watch()) as notices:
        assert next(notices).is_resync
        workloads.create(spec(owner))
        pods = (pod for notice in notices for pod in notice.pods)
        ready = next(pod for pod in pods if pod.ready)
        workloads.delete(ready)
        assert next(pod for pod in pods if pod.ended_or_terminating).uid == ready.uid


def test_a_workspace_is_seeded_once_and_outlives_its_pods(runtime, owner):
    seed = current.storage().seed(owner, {"a b/é.txt": "x\r\n", "run": "#!/bin/sh\necho ran", "-rf": ""})
    run(seed)
    assert in_workspace(
        owner, 'test "$PWD" = "$WORKSPACE"; ./run; od -An -c a\\ b/*; echo kept >run'
    ).split() == [*("ran", "x", "\\r", "\\n")]
    run(seed)
    assert in_workspace(owner, "cat run") == "kept\n"


@needs_containers
def test_a_pod_sees_only_its_own_workspace(runtime, owner, settings):
    other = Owner("test", new_id("tst"), "prj-2")
    run(current.storage().seed(other, {"theirs": ""}))
    run(current.storage().seed(owner, {}))
    script = f"""ls -A; test ! -e {settings.HOME.path}; test ! -e ../../{other.id}; test ! -e {runtime.store}
        test ! -e /var/run/secrets; test ! -w /usr/bin; grep CapEff /proc/self/status"""
    assert in_workspace(owner, script).split() == ["CapEff:", "0" * 16]


def test_prune_and_remove_follow_no_link(runtime, owner):
    storage, source = current.storage(), Owner("test", new_id("tst"), "prj-1")
    run(storage.seed(source, {"file": "new"}))
    run(storage.seed(owner, {"old": ""}))
    in_workspace(owner, f"mkdir shut; touch shut/a; chmod 0 shut; ln -s /store/v1/{source.id} trap")
    run(replace(storage.prune(owner, keep=2, up_to=2), command=("mkdir", "-m777", "2")))
    run(storage.prune(owner, keep=2, up_to=2))
    assert in_workspace(owner, f"ln -s /store/v1/{source.id} trap", 2) == ""
    assert run(replace(storage.prune(owner, keep=2, up_to=2), command=("ls",))) == "2\n"
    run(storage.remove(owner))
    left = run(replace(storage.remove(owner), command=("ls", "v1")))
    assert owner.id not in left
    assert in_workspace(source, "cat file") == "new"


def test_an_exec_shares_the_pods_files_and_variables_and_may_leave_a_daemon(workloads, owner):
    main = spec(owner, "sh", "-c", "echo main >/tmp/a; sleep 600", env={"A": "1"}, allows_exec=True)
    workloads.create(main)
    pod = wait_for_pod(main.ref, lambda pod: pod.ready)

    def shell(script, line=""):
        return workloads.execute(pod, ["sh", "-c", script], line)

    eventually(lambda: shell("cat /tmp/a").succeeded)
    lines = [f"it's $line {number}" for number in range(8)]
    outcomes = run_concurrently(
        *(lambda line=line: shell('read -r line; echo "$A $line"', line) for line in lines)
    )
    assert outcomes == [ExecResult(True, f"1 {line}\n") for line in lines]
    assert shell("(sleep 0.2; echo later >/tmp/b) >/dev/null 2>&1 & echo no >&2; exit 3") == ExecResult(
        False, "no\n"
    )
    eventually(lambda: shell("cat /tmp/b").output == "later\n")
    assert BUNDLE_MISSING.search(workloads.execute(pod, ["/no/program"], "").output)

    workloads.freeze(pod)
    wait_for_pod(main.ref, lambda pod: pod.frozen)
    workloads.thaw(pod, CPU)
    assert wait_for_pod(main.ref, lambda pod: not pod.frozen).uid == workloads.list(node=pod.node)[0].uid
    assert shell("true").succeeded
