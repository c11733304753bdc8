"""Snapshots and builds with a whole Kimo."""

import io
import tarfile
from contextlib import contextmanager

from tests.support.api import Session, Snapshot, expect, refusal
from tests.support.needs import only_local
from tests.support.waiting import eventually
from tests.support.workbench import needed


@contextmanager
def admitting_builders(stack):
    stack.namespace and stack.namespace.enforce("privileged")
    try:
        yield
    finally:
        stack.namespace and stack.namespace.enforce("restricted")


def test_ten_rounds_of_write_pause_resume_snapshot_and_restore(stack):
    api, session, parent = stack.api, stack.session(), None
    for round in range(10):
        expect(api.put(session.file(f"rounds/{round}"), content=f"{round}\n"), 200)
        session.do("pause"), session.do("resume")
        snapshot = api.create(f"{session.path}:snapshot?wait=60")
        assert (snapshot["state"], snapshot["parent_id"]) == ("ready", parent and parent.id)
        session.delete(), parent and parent.delete()
        parent = Snapshot(api, snapshot)
        session = Session(api, api.create("sessions?wait=60", snapshot_id=parent.id))
        assert session.output("cat rounds/*").split() == [str(each) for each in range(round + 1)]
    stopped = expect(api.request("DELETE", f"{session.path}?wait=60", json={"final_snapshot": True}), 200)
    final = Snapshot(api, {"id": stopped["final_snapshot_id"]})
    assert (stopped["state"], final["state"], final["billed_bytes"]) == ("stopped", "ready", 0)
    parent.delete()
    final.patch(ttl=1), final.becomes("deleted"), parent.becomes("deleted")
    assert not list(stack.home.path.glob("objects/blocks/*/*/*/*"))


@only_local
def test_a_porter_that_is_killed_in_an_upload_goes_on(stack):
    session = stack.session()
    checksum = session.output("head -c 150000000 /dev/urandom >large; cksum large")
    snapshot, blocks = session.snapshot(), lambda: list(stack.home.path.glob("objects/blocks/*/*/*/*"))
    eventually(blocks)
    stack.kill("porter")
    assert (snapshot["state"], session["state"]) == ("uploading", "running")
    snapshot.becomes("ready", 60)
    assert sum(block.stat().st_size for block in blocks()) == snapshot["billed_bytes"]
    assert stack.session(snapshot_id=snapshot.id).output("cksum large") == checksum
    snapshot.delete(), snapshot.becomes("deleted")


def test_a_containerfile_becomes_a_session_that_sees_the_images_files(stack, workbench):
    api, base = stack.api, needed(workbench).base
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("app/greeting")).size = 5
        archive.addfile(member, io.BytesIO(b"hello"))
    assert refusal(api.put("contexts", content=b"PK not a tar")) == (400, "invalid_request")
    context = expect(api.put("contexts", content=packed.getvalue()), 200)["digest"]
    lines = [f"FROM {base}", "COPY app /app", "RUN echo ' world' >>/app/greeting && rm /bin/vi", "ENV TONE=kind"]
    with admitting_builders(stack):
        version = api.version(containerfile="\n".join(lines), context=context, setup="cp /app/greeting .")
        with api.stream("GET", f"{version.path}/logs?follow=true") as answer:
            followed = [(line, version["state"]) for line in answer.iter_lines()]
    assert followed[0] == ("--> build has begun", "building")
    assert [line for line, _ in followed] == version.log().splitlines()
    assert version["reason"] == "Passed: build, sbom, scan, sign, setup, boot. Skipped: resolve"
    session = stack.session(template=version["name"])
    seen = session.output("cat /app/greeting greeting; echo $TONE; id -u; ls /bin/vi /usr/bin/python3 2>&1 | grep -c such")
    assert seen == "hello world\nhello world\nkind\n1000\n2\n"
    eventually(lambda: not stack.leftovers(version.id))
