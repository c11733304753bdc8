"""Tests of the console pages for sessions, runs, volumes and nodes, in a real browser."""

from playwright.sync_api import expect

from tests.support.api import Node, Session
from tests.support.browser import confirm_action, expect_state, press, save_screenshot, submit_create_form
from tests.support.needs import only_local

MARKUP = "<b>bold</b> & <script>alert(1)</script>"


@only_local
def test_a_session_shows_its_timeline_beside_its_runs_and_its_node_is_drained(stack, page, console):
    volume, template = stack.api.volume(name="datasets").becomes("available"), stack.api.template()
    console("sandboxes/session/add/")
    submit_create_form(page, template=template["name"], volume_id="datasets")
    session = Session(stack.api, stack.api.all("sessions", template=template["name"])[0]).becomes("running")
    session.run(["echo", MARKUP]), session.run("ls -l; cat missing"), session.run("sleep 9", timeout_ms=100)
    long = session.start("echo working; sleep 100")
    console(f"runs/run/{long.id}/change/")
    save_screenshot(page, "run")
    confirm_action(page, "Cancel run")
    page.get_by_role("link", name=session.id).click()
    for label, state in (("Pause", "paused"), ("Resume", "running")):
        confirm_action(page, label)
        expect_state(page, state)
    expect(page.locator("#trace li")).to_contain_text(
        ["pending", "provisioning", "running", "paused", "running"]
    )
    expect(page.locator("#runs article")).to_contain_text([MARKUP, "No such file", "timed_out", "cancelled"])
    timeline, runs = (page.locator(part).bounding_box() for part in ("#trace", "#runs"))
    assert timeline["x"] + timeline["width"] <= runs["x"]
    page.set_viewport_size({"width": 1440, "height": 1500})
    save_screenshot(page, "session")
    page.set_viewport_size({"width": 1440, "height": 900})

    press(page, "Open")
    page.wait_for_url(f"{session.url}/")
    session.do("pause"), page.reload()
    expect(page.locator("h1")).to_contain_text("is paused")
    save_screenshot(page, "paused")

    console(f"sandboxes/session/{session.id}/change/")
    expect_state(page, "paused")
    confirm_action(page, "Kill", reason="Mining")
    assert (session.becomes("stopped")["state_reason"], session["state_detail"]) == (
        "policy_violation",
        "Mining",
    )
    console(f"volumes/volume/{volume.id}/change/"), save_screenshot(page, "volume")
    confirm_action(page, "Delete")
    volume.becomes("deleted")

    node = Node.named(stack.api, "local")
    console("nodes/node/"), save_screenshot(page, "nodes")
    page.get_by_role("link", name="local", exact=True).click()
    try:
        confirm_action(page, "Cordon")
        confirm_action(page, "Drain", notice_s="5 min", deadline_s="2H")
        save_screenshot(page, "node")
    finally:
        confirm_action(page, "Uncordon")
    assert {"cordoned", "draining"} < set(node.states())
    assert node["state"] == "ready"
    console("webhooks/event/?q=" + node.id)
    page.get_by_role("link", name="node.draining").click()
    expect(page.locator("body")).to_contain_text("within 7200 s")
