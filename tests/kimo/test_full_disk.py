"""Tests of `kimo up` with its home on a disk of 600 MB."""

import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.api import Snapshot, status_and_code
from tests.support.browser import save_screenshot
from tests.support.namespaces import namespace
from tests.support.needs import need
from tests.support.waiting import eventually

ENDLESS_WRITERS = {
    "fast": "cat /dev/zero >log",
    "appending": "while head -c 1M /dev/zero >>log; do sleep 0.005; done",
    "allocating": "for name in $(seq 60); do fallocate -l 15M $name & done; sleep 99",
}


@pytest.fixture
def small_disk(new_stack, tmp_path, containers):
    need(os.geteuid() == 0, "It needs root, to mount a tmpfs")
    with namespace("--mount") as mounts:
        mounts.run(f"mkdir {tmp_path}/kimo; mount -t tmpfs -o size=600m,mode=700 small {tmp_path}/kimo")
        command = [*mounts.enter, sys.executable, "-m", "kimo", "up"]
        with new_stack(tmp_path, command, KIMO_TIERS="0.1:512:2048") as stack:
            stack.disk = Path(f"/proc/{mounts.pid}/root{stack.home.path}")
            yield stack
        assert not stack.crashes()


def test_one_tenant_writes_without_end_and_another_sees_no_error(small_disk):
    stack, stopping, rounds, errors = small_disk, threading.Event(), [], []
    other = stack.api.with_new_key(organization=stack.api.create("organizations", name="Other")["id"])
    steady = other.session().becomes("running")

    def work():
        try:
            while not stopping.is_set() and len(rounds) < 1000:
                session = other.session().becomes("running")
                for each in (steady, session):
                    assert each.output("head -c 1M /dev/zero >file && wc -c <file") == "1048576\n"
                rounds.append(session.delete())
        except Exception as error:
            errors.append(error)

    free_at_first = shutil.disk_usage(stack.disk).free
    (worker := threading.Thread(target=work)).start()
    try:
        for command in ENDLESS_WRITERS.values():
            (writer := stack.session()).start(command)
            assert writer.becomes("stopped", 60).ending() == ("stopped", "policy_violation")
            assert writer["state_detail"] == "It kept writing when the disk of KIMO_HOME was nearly full"
            assert writer["final_snapshot_id"]
            writer.delete()  # Until then its files are kept.
            eventually(lambda: shutil.disk_usage(stack.disk).free > free_at_first - 100 * 2**20)
        # An environment's files stay, so the disk stays low.
        environment = stack.environment({"command": ENDLESS_WRITERS["fast"], "ports": []}).becomes(
            "failed", 60
        )
        assert "nearly full" in environment["reason"]
        count = len(rounds)
        eventually(lambda: errors or len(rounds) > count + 2, 60)
    finally:
        stopping.set(), worker.join()
    assert errors == []
    assert "Restarting it" not in stack.read_log()


@pytest.mark.parametrize(("share", "step"), [(0.9, "error"), (0.4, "uploading")])
def test_a_final_snapshot_that_does_not_fit_leaves_room_for_new_work(small_disk, share, step):
    stack, session = small_disk, small_disk.session()
    size = int((shutil.disk_usage(stack.disk).free - 150 * 2**20) * share)
    session.output(f"head -c {size + 20 * 2**20} /dev/urandom >big")
    session.do("terminate")
    final, lowest = Snapshot(stack.api, {"id": session["final_snapshot_id"]}), []
    while "nearly full" not in final["reason"] and len(lowest) < 2000:
        lowest.append(shutil.disk_usage(stack.disk).free)
    assert (final["state"], "nearly full" in final["reason"]) == (step, True)
    assert min(lowest) > 90 * 2**20
    assert stack.session().output("echo new") == "new\n"


def test_a_disk_filled_from_outside_is_reported_and_kimo_still_deletes_and_starts(small_disk, page):
    stack = small_disk
    environment, session = stack.environment().becomes("active"), stack.session()

    def fill(name, leaving):
        status = os.statvfs(stack.disk)
        with (stack.disk / name).open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, status.f_bavail * status.f_frsize - leaving)

    fill("most", leaving=40 * 2**20)
    for collection, body in {"sessions": {}, "environments": {}, "instances": {"team": "a"}}.items():
        answer = stack.api.post(collection, json={"template": "demo-web", **body})
        assert (status_and_code(answer), "disk of KIMO_HOME" in answer.text) == ((503, "disk_full"), True)
    ready = stack.http.get(f"{stack.origin}/readyz")
    assert (ready.status_code, [name for name, is_ok in ready.json().items() if not is_ok]) == (
        503,
        ["disk"],
    )
    page.goto(stack.summary["Console"])
    for label, text in zip(
        ("#id_username", "#id_password"), stack.summary["Login"].split(" / "), strict=True
    ):
        page.fill(label, text)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("alert").filter(has_text="disk of KIMO_HOME is nearly full")).to_be_visible()
    save_screenshot(page, "disk-full")
    assert session.output("echo alive") == "alive\n"

    stack.stop()
    fill("rest", leaving=0)
    assert "nearly full" in stack.start()["Disk"]
    environment.delete()
    eventually(lambda: not (stack.disk / "store/workspaces/v1" / environment.id).exists())
    (stack.disk / "most").unlink()
    assert stack.session().output("echo again") == "again\n"
