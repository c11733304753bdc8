"""Tests of the console in a real browser."""

import json
import re
from functools import partial

from playwright.sync_api import expect

from kimo.core.db.ids import random_label
from tests.support.api import APP, Environment
from tests.support.browser import confirm_action, expect_state, go_to, save_screenshot, submit_create_form
from tests.support.needs import needs_egress, only_local
from tests.support.waiting import ROOT, eventually, throughout


@only_local
def test_each_cause_is_named_in_the_console_and_the_waiting_page(stack, page, console):
    console("")
    crashing = stack.environment({"command": "echo '<b>no config</b>'; exit 1"}, name="crashing")
    expect(page.locator("#problems article", has_text="crashing")).to_contain_text("exited with code 1")
    save_screenshot(page, "front")
    console(f"workspaces/environment/{crashing.id}/")
    expect(page.locator("pre")).to_have_text("<b>no config</b>")
    save_screenshot(page, "environment-crashing")

    stack.environment(name="healthy").becomes("active")
    console("pods/?q=HEALTHY&ready=yes")
    expect(page.locator("#pods tbody tr")).to_have_text(
        [re.compile(r"The pod is ready.*\d+ s\s+\d+ s", re.S)]
    )
    with stack.frozen("node"):
        console("pods/")
    expect(page.locator("#content").get_by_role("alert")).to_contain_text("The runtime cannot be reached")
    save_screenshot(page, "pods-down")

    page.goto(f"{stack.origin}/api/v1/docs")
    expect(page.get_by_text("/api/v1/balance").first).to_be_visible()
    assert "no config" not in stack.request(crashing, headers={"Accept": "text/html"}).text
    page.goto(crashing.do("login")["url"])  # Last, as the page's reload would abort a later navigation.
    expect(page.locator("body")).to_contain_text("exited with code 1")
    expect(page.locator("pre")).to_have_text("<b>no config</b>")
    save_screenshot(page, "waiting")


def test_each_cause_is_named_in_the_api_and_the_waiting_page(stack):
    causes = {"exited with code 1": {"command": "exit 1"}, "Insufficient cpu": {"tier": 3}}
    if stack.namespace:
        causes["image cannot be pulled"] = {"image": "nowhere/nothing"}
    for cause, environment in {cause: stack.environment(each) for cause, each in causes.items()}.items():
        eventually(lambda each=environment, cause=cause: cause in each["reason"])
        ask = partial(stack.request, environment, headers={"Accept": "text/html"})
        eventually(lambda ask=ask, cause=cause: cause in ask().text)


@only_local
def test_a_member_works_in_their_own_organization_until_staff_disable_the_project(stack, page, console):
    organization = stack.api.create("organizations", name=f"Lab {random_label(4)}")["id"]
    tenant = stack.api.with_new_key(organization=organization)
    project = tenant.create("projects", name="<i>Shop</i>")
    theirs = stack.environment(name="theirs", public=False).becomes("active")
    member = tenant.create("members", email=f"{random_label(6)}@example.com")
    console(f"projects/member/{member['id']}/change/")
    link, staff = confirm_action(page, "Password link", answer="It works once"), page.context.cookies()
    page.context.clear_cookies()
    page.emulate_media(color_scheme="dark")

    page.goto(link)
    for field in page.locator("input[type=password]").all():
        field.fill("correct horse")
    page.get_by_role("button", name="Save and log in").click()
    expect(page.locator("#environments")).to_contain_text("0 active")
    expect(page.locator("html")).to_have_class(re.compile("dark"))
    save_screenshot(page, "front-empty")
    assert console(f"workspaces/environment/{theirs.id}/change/").status == 404
    expect(page.locator("#content")).to_contain_text("you have no access to it")
    expect(page.get_by_role("link", name="Nodes")).to_have_count(0)

    page.goto(stack.summary["Console"] + "catalog/template/add/yaml/")
    submit_create_form(page, definition=json.dumps({"name": "app", **APP}))
    go_to(page, "Overview")
    page.get_by_role("link", name="New environment").click()
    submit_create_form(page, project="<i>Shop</i>", template="app", name="mine", app_ttl_s="soon")
    expect(page.locator("#content")).to_contain_text("is not a duration")
    submit_create_form(page, app_ttl_s="1 hour")
    expect_state(page, "active")
    save_screenshot(page, "environment")
    environment = Environment(tenant, tenant.all("environments", name="mine")[0])
    assert stack.request(environment).status_code == 401
    console("pods/")
    assert set(page.locator("#pods tbody a").all_inner_texts()) == {"mine"}
    console("workspaces/environment/")
    page.get_by_role("button", name="Open", exact=True).click()
    expect(page.locator("body")).to_contain_text('"target": "/"')

    page.context.add_cookies(staff)
    console(f"projects/project/?organization={organization}")
    page.get_by_role("link", name="<i>Shop</i>").click()
    confirm_action(page, "Disable", reason="Unpaid")
    expect(page.locator("#trace")).to_contain_text(re.compile(r"disabled\s+Unpaid\s+user:admin"))
    save_screenshot(page, "project")
    assert environment["status"] == "suspended"
    confirm_action(page, "Enable")
    assert tenant.read(f"projects/{project['id']}")["enabled"]


@only_local
def test_an_environment_is_suspended_woken_restarted_published_and_deleted(stack, page, console):
    environment = stack.environment(name="draft").becomes("active")
    sibling = stack.environment(name="production").becomes("active")
    console(address := f"workspaces/environment/{environment.id}/change/")
    for label, status in [("Suspend", "suspended"), ("Wake", "active"), ("Restart", "active")]:
        confirm_action(page, label)
        expect_state(page, status)
    confirm_action(page, "Publish", answer="This field is required")
    console(address)
    confirm_action(page, "Publish", to="production")
    eventually(lambda: sibling["publication"]["state"] == "done")
    console("workspaces/environment/?q=draft")
    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#chosen strong")).to_have_text("draft")
    assert environment["status"] == "active"
    page.locator("#dialog").get_by_role("button", name="Delete").click()
    expect(page.locator("#content")).to_contain_text("No environment matches")
    assert [change["actor"] for change in environment.trace()].count("user:admin") == 4


@only_local
def test_an_environment_is_saved_restored_and_rolled_back(stack, page, console):
    name = f"a{random_label(8)}"
    stack.api.template(name=name, files=APP["files"] | {"page": "1", "notes": "1"})
    environment = stack.api.environment(template=name, public=True).becomes("active")
    console(address := f"workspaces/environment/{environment.id}/change/")
    confirm_action(page, "Snapshot")
    (snapshot,) = eventually(lambda: stack.api.all("snapshots", environment_id=environment.id, state="ready"))
    stack.request(environment, "/file?name=notes", "PUT", content=b"mine")
    stack.api.template(name=name, files=APP["files"] | {"page": "2", "notes": "2"})
    environment.do("deploy?wait=60", template=name)

    def serves(*texts):
        files = (stack.request(environment, f"/file?name={each}").text for each in ("page", "notes"))
        return environment["last_update"]["state"] == "done" and tuple(files) == texts

    eventually(lambda: serves("2", "mine"))
    console(address)
    expect(page.locator(".kimo-fields")).to_contain_text("notes")
    confirm_action(page, "Roll back")
    eventually(lambda: serves("1", "mine"))
    confirm_action(page, "Restore", snapshot_id=snapshot["id"])
    eventually(lambda: serves("1", "1"))
    console(address)
    save_screenshot(page, "environment-updates")


@only_local
def test_an_ended_session_is_started_again_with_its_files(stack, page, console):
    session = stack.session()
    session.output("echo mine >work")
    session.do("terminate"), session.becomes("stopped")
    eventually(lambda: stack.api.all("snapshots", session_id=session.id, state="ready"))
    console(f"sandboxes/session/{session.id}/change/")
    save_screenshot(page, "session-ended")
    confirm_action(page, "Start again")
    (again,) = (each for each in stack.api.all("sessions", live=True) if each["restart_of"] == session.id)
    assert again["id"] in page.url
    assert stack.api.create(f"sessions/{again['id']}/runs?wait=60", command="cat work")["stdout"] == "mine\n"


@only_local
@needs_egress
def test_jupyterlab_runs_a_cell_and_keeps_its_files(stack, page, package_index):
    package_index.add("jupyterlab")
    template = stack.api.create("templates", **json.loads((ROOT / "examples/jupyterlab.json").read_text()))
    environment = stack.api.environment(template=template["name"])
    page.goto(environment.do("login")["url"])
    page.locator(".jp-LauncherCard[data-category=Notebook]").first.click(timeout=240_000)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle", timeout=60_000)
    page.locator(".jp-Notebook .cm-content").first.fill("open('answer', 'w').write('42'); print(6 * 7)")
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-OutputArea-output")).to_have_text("42")
    save_screenshot(page, "jupyterlab")
    # A cell that uses no CPU and prints nothing keeps the environment awake. An open tab does not.
    page.locator(".jp-Notebook .cm-content").last.fill("import time; time.sleep(25)")
    page.keyboard.press("Shift+Enter")
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Busy")
    environment.patch(app_ttl_s=4, agent_ttl_s=4)
    throughout(lambda: environment["status"] == "active", 18)
    environment.becomes("suspended", 90)
    throughout(lambda: environment["status"] == "suspended", 8)
    page.close()
    assert (
        stack.request(environment, "/api/contents/answer", headers={"Kimo-Token": stack.api.key}).json()[
            "content"
        ]
        == "42"
    )
