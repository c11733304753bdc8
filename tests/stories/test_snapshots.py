"""End-to-end tests of snapshots and builds."""

from django.template.defaultfilters import filesizeformat
from playwright.sync_api import expect as expect_page

from tests.support.api import Session, Snapshot, expect, status_and_code
from tests.support.browser import confirm_action, save_screenshot
from tests.support.build_services import FROM_BUSYBOX, fake_pip_install, require_build_services
from tests.support.needs import only_local
from tests.support.waiting import eventually


def stored_bytes(stack):
    return sum(block.stat().st_size for block in stack.home.path.glob("objects/blocks/*/*/*/*"))


def billed_bytes(stack):
    return sum(snapshot["billed_bytes"] for snapshot in stack.api.all("snapshots", limit=1000))


def test_ten_rounds_of_write_pause_resume_snapshot_and_restore(stack):
    api, session, parent = stack.api, stack.session(), None
    for round in range(10):
        expect(api.put(session.file(f"rounds/{round}"), content=f"{round}\n"), 200)
        session.do("pause"), session.do("resume")
        snapshot = api.create(f"{session.path}:snapshot?wait")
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
    assert stored_bytes(stack) == billed_bytes(stack)


@only_local
def test_an_upload_resumes_after_the_porter_is_killed(stack):
    session = stack.session()
    checksum = session.output("head -c 150000000 /dev/urandom >large; cksum large")
    before, snapshot = stored_bytes(stack), session.snapshot()
    eventually(lambda: stored_bytes(stack) > before, max_pause_s=0.01)  # The upload takes a second.
    stack.kill("porter")
    assert (snapshot["state"], session["state"]) == ("uploading", "running")
    snapshot.becomes("ready", 60)
    assert stored_bytes(stack) == billed_bytes(stack) > 150_000_000
    assert stack.session(snapshot_id=snapshot.id).output("cksum large") == checksum
    snapshot.delete(), snapshot.becomes("deleted")


def test_a_containerfile_becomes_a_session_that_sees_the_images_files(stack, build_services):
    api = stack.api
    assert status_and_code(api.put("contexts", content=b"PK not a tar")) == (400, "invalid_request")
    context = expect(
        api.put("contexts", content=require_build_services(build_services).busybox_context()), 200
    )["digest"]
    lines = [FROM_BUSYBOX, "RUN mkdir /app && echo hello world >/app/greeting && rm /bin/vi", "ENV TONE=kind"]
    lines.append(fake_pip_install("sound"))
    version = api.version(containerfile="\n".join(lines), context=context, setup="cp /app/greeting .")
    with api.stream("GET", f"{version.path}/logs?follow=true") as answer:
        followed = [(line, version["state"]) for line in answer.iter_lines()]
    assert followed[0] == ("==> build has begun", "building")
    assert [line for line, _ in followed] == version.log().splitlines()
    assert version["reason"] == "Passed: build, sbom, scan, sign, setup, boot. Skipped: resolve"
    session = stack.session(template=version["name"])
    seen = session.output(
        "cat /app/greeting greeting; echo $TONE; id -u; ls /bin/vi /usr/bin/python3 2>&1 | grep -c such"
    )
    assert seen == "hello world\nhello world\nkind\n0\n2\n"
    eventually(lambda: not stack.leftovers(version.id))


@only_local
def test_the_console_shows_versions_logs_findings_and_snapshots(stack, build_services, page, console):
    first, base = (
        stack.api.version(name="shown", setup="head -c 3000000 /dev/urandom >data"),
        require_build_services(build_services).base,
    )
    lines = [
        f"FROM {base}",
        "RUN echo '<b>working</b>'",
        fake_pip_install("leaky"),
        fake_pip_install("creaky"),
    ]
    second = stack.api.version(name="shown", containerfile="\n".join(lines))
    page.set_viewport_size({"width": 1440, "height": 2200})
    console(f"catalog/template/{second.id}/change/")
    expect_page(page.locator("#findings tbody tr")).to_contain_text(
        ["critical, blocks", "<b>A fault</b> in creaky"], timeout=90_000
    )
    expect_page(page.locator("#log")).to_contain_text("\n<b>working</b>")
    expect_page(page.locator("#versions tbody tr")).to_contain_text(["failed", "ready"])
    page.reload(), save_screenshot(page, "template-failed")
    page.locator("#versions a").click(), save_screenshot(page, "template-ready")

    session = stack.session(template="shown")
    session.output("head -c 1000000 /dev/urandom >more")
    page.set_viewport_size({"width": 1440, "height": 1300})
    console(f"sandboxes/session/{session.id}/change/"), confirm_action(page, "Snapshot")
    snapshot = Snapshot(stack.api, stack.api.all("snapshots", session_id=session.id)[0]).becomes("ready")
    page.get_by_role("link", name=first["starting_snapshot_id"]).click()
    expect_page(page.locator("#snapshots tbody tr")).to_contain_text([snapshot.id])
    save_screenshot(page, "snapshot")
    console(f"sandboxes/session/{session.id}/change/"), save_screenshot(page, "session-snapshots")
    console("snapshots/snapshot/"), save_screenshot(page, "snapshots")
    expect_page(page.locator("#result_list tbody tr").first).to_contain_text(
        filesizeformat(snapshot["shared_bytes"])
    )
    page.get_by_role("link", name=snapshot.id).click(), confirm_action(page, "Delete")
    snapshot.becomes("deleted")
