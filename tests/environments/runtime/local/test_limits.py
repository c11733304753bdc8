"""Tests of the memory, process and disk limits, which the local node enforces by measuring."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from environments.runtime import current
from environments.runtime.local.engine import MAX_PROCESSES
from tests.support.needs import need, needs_containers, needs_many_users, on_local
from tests.support.runtimes import reconcile

pytestmark = [on_local, needs_containers]

SMALL_TIER = 4  # This tier has 48 MiB of memory and 256 MiB of disk.
FILL = "head -c {}M /dev/zero >{}"
# The command keeps writing, since what a folder holds when its pod is first measured is tolerated.
GROW = "for _ in $(seq 30); do fallocate -l 100M large-$(date +%N); sleep 0.5; done; sleep 100"
WRITE_TO_OPEN_FILE = """python3 -c 'import ctypes, os, time; file = {}
[os.write(file, bytes(2**20)) for _ in range({})]; time.sleep(99)'"""


def start(runtime, exec_target, command):
    run = exec_target.start(command)
    runtime.reconcile_until(exec_target, lambda: reconcile(run) or run["state"] != "queued")
    return run


def ending_of(runtime, session, command):
    start(runtime, session, command)
    runtime.reconcile_until(session, lambda: session["state"] in ("stopped", "failed"))
    return session["state_reason"], session["state_detail"]


def test_mapped_files_and_shared_pages_are_not_overcounted(api, runtime):
    script = """import mmap, os, time
with open("large", "wb") as file, open("/dev/shm/shared", "wb") as shared:
    [file.write(bytes(2**20)) for _ in range(100)], [shared.write(bytes(2**20)) for _ in range(18)]
files = [os.open(name, os.O_RDONLY) for name in ("large", "/dev/shm/shared")]
maps = [mmap.mmap(file, 0, prot=mmap.PROT_READ) for file in files]
children = os.fork(), os.fork()
total = sum(sum(each[::4096]) for each in maps)
time.sleep(2)
all(children) and print("read", total)"""
    session = runtime.session(api, {"tier": SMALL_TIER})
    assert runtime.output(session, ["python3", "-S", "-c", script]) == "read 0\n"


@pytest.mark.parametrize(
    "command",
    [FILL.format(90, "/dev/shm/a"), WRITE_TO_OPEN_FILE.format('ctypes.CDLL(None).memfd_create(b"a", 0)', 90)],
    ids=["shm", "memfd"],
)
def test_files_in_memory_count_as_memory(api, runtime, command):
    session = runtime.session(api, {"tier": SMALL_TIER})
    run = session.start(f"{command}; sleep 100" if "shm" in command else f"exec {command}")
    runtime.reconcile_until(session, lambda: reconcile(run) or run["ended_at"])
    assert run["reason"] == "oom"


@pytest.mark.parametrize(
    "command",
    [
        f"mkdir /app; {FILL.format(100, '/tmp/a')}; {FILL.format(100, '/app/a')}; {FILL.format(100, 'a')}",
        WRITE_TO_OPEN_FILE.format('os.open("/tmp", os.O_TMPFILE | os.O_WRONLY)', 300),
        "seq 70000 | xargs touch",
    ],
    ids=["tmp-root-and-workspace", "unlinked", "empty-files"],
)
def test_all_that_a_session_writes_counts_against_its_tier(api, runtime, command):
    reason, detail = ending_of(runtime, runtime.session(api, {"tier": SMALL_TIER}), command)
    assert (reason, detail) == ("policy_violation", "It used more disk than its tier has, which is 256 MiB")


MAP_AND_CLOSE = """import ctypes, os, time
libc = ctypes.CDLL(None)
for _ in range({count}):
    file = {opening}
    [os.write(file, bytes(2**20)) for _ in range(10)]
    libc.mmap(None, 4096, 1, 1, file, 0), os.close(file)
time.sleep(99)"""


@pytest.mark.parametrize(
    ("opening", "count", "reason"),
    [
        ('os.open("/tmp", os.O_TMPFILE | os.O_RDWR)', 30, "policy_violation"),
        ('libc.memfd_create(b"a", 0)', 9, "oom"),
    ],
    ids=["on-disk", "in-memory"],
)
def test_a_file_that_only_a_mapping_holds_counts_too(api, runtime, opening, count, reason):
    need(os.geteuid() == 0, "The kernel shows mapped files only to root")
    command = ["python3", "-c", MAP_AND_CLOSE.format(opening=opening, count=count)]
    session = runtime.session(api, {"tier": SMALL_TIER})
    run = session.start(command)
    runtime.reconcile_until(session, lambda: reconcile(run) or run["ended_at"])
    runtime.reconcile_until(session, lambda: reason in (run["reason"], session["state_reason"]))


def test_an_exec_counts_against_the_containers_memory(api, runtime):
    session = runtime.session(api, {"tier": SMALL_TIER})
    command = ["python3", "-c", "import time; held = b'x' * 90 * 2**20; time.sleep(99)"]
    with ThreadPoolExecutor() as pool:
        execution = pool.submit(current.workloads().execute, runtime.pod(session), command, "")
        assert not execution.result(25).succeeded
    assert runtime.output(session, "echo alive") == "alive\n"


def test_a_process_cannot_give_its_child_another_parent(api, runtime):
    script = """import ctypes, os
libc, stack = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(2**16)
print(libc.clone(libc.getpid, ctypes.byref(stack, 2**15), 0x8000, None), os.strerror(ctypes.get_errno()))"""
    assert runtime.output(runtime.session(api), ["python3", "-c", script]) == "-1 Operation not permitted\n"


def test_fallocate_cannot_reserve_more_than_the_disk_limit(api, runtime):
    session = runtime.session(api)
    script = (
        "fallocate -l 10M small && du -m small && fallocate -p -l 1G small && ! fallocate -l 1G large 2>&1"
    )
    assert (
        runtime.output(session, script) == "10\tsmall\nfallocate: fallocate failed: No space left on device\n"
    )
    reserve = "fcntl.ioctl(open('large', 'w'), 0x40305828, struct.pack('4xqq24x', 0, 2**30))"
    assert "Inappropriate ioctl" in runtime.output(
        session, f'! python3 -c "import fcntl, struct; {reserve}" 2>&1'
    )


@pytest.mark.slow
def test_a_volume_has_its_own_size_and_keeps_its_files(api, runtime):
    volume = runtime.settle(api.volume(size_gib=1), "available")
    session = runtime.session(api, volume_id=volume.id)
    fill = "for each in {}; do fallocate -l 200M $VOLUME/$each; done"
    assert runtime.output(session, fill.format("a b") + "; sleep 4; echo alive") == "alive\n"
    assert "than its volume has, which is 1024 MiB" in ending_of(runtime, session, fill.format("c d e f"))[1]
    runtime.settle(volume, "available")
    assert (
        runtime.output(runtime.session(api, volume_id=volume.id), "sleep 1; rm $VOLUME/[b-f]; ls $VOLUME")
        == "a\n"
    )


@pytest.mark.slow
def test_an_environment_past_its_disk_fails_and_can_be_started_to_clean_up(api, runtime):
    environment = runtime.settle(api.environment(), "active")
    start(runtime, environment, f"echo mine >note; {GROW}")
    assert "more disk than its tier has" in runtime.settle(environment, "failed")["reason"]
    environment.do("retry")
    runtime.settle(environment, "active")
    assert runtime.output(environment, "sleep 4; rm large-*; cat note") == "mine\n"


@pytest.mark.slow
def test_an_environment_past_its_disk_cannot_grow_by_starting_again_and_again(api, runtime):
    environment = runtime.settle(api.environment({"command": GROW, "ports": []}), "failed")
    for _ in range(16):
        if "have grown by another 1 GiB" in environment["reason"]:
            return
        assert "more disk than its tier has" in environment["reason"]
        environment.do("retry")
        runtime.settle(environment, "failed")
    pytest.fail("It was started every time")


THREADS = """import threading, time
threading.stack_size(2**16)
try:
    for count in range(1500):
        threading.Thread(target=time.sleep, args=[99], daemon=True).start()
except RuntimeError:
    print(count, flush=True)
"""


def test_a_pod_cannot_start_more_processes_than_its_limit_and_others_still_can(api, runtime):
    greedy, other = runtime.session(api), runtime.session(api)
    run = start(runtime, greedy, ["python3", "-c", THREADS + "time.sleep(99)"])
    count = int(runtime.reconcile_until(run, lambda: run["stdout"]))
    assert MAX_PROCESSES - 30 < count < MAX_PROCESSES
    assert int(runtime.output(other, ["python3", "-c", THREADS])) > MAX_PROCESSES - 30


@needs_many_users
def test_changing_user_gives_no_more_processes(api, runtime):
    as_each_user = f"import os\nos.setuid(1 + bool(os.fork()) + 2 * bool(os.fork()))\n{THREADS}time.sleep(99)"
    reason, detail = ending_of(runtime, runtime.session(api, {"user": 0}), ["python3", "-c", as_each_user])
    assert (reason, "processes" in detail) == ("policy_violation", True)
