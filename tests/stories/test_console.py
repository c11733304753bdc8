"""In a real browser."""

import json
import re

from playwright.sync_api import expect

from tests.support.browser import act, picture
from tests.support.needs import only_local
from tests.support.waiting import ROOT, eventually


def test_each_cause_is_named_in_the_api_the_console_and_the_waiting_page(stack, page, console):
    crashing = stack.environment({"command": "echo '<b>no config</b>'; exit 1"}, name="crashing")
    causes = {crashing: "exited with code 1", stack.environment({"tier": 3}, name="huge"): "Insufficient cpu"}
    if stack.namespace:
        causes[stack.environment({"image": "nowhere/nothing"}, name="mistyped")] = "image cannot be pulled"
    for environment, cause in causes.items():
        eventually(lambda each=environment, cause=cause: cause in each["reason"])
        # A tab of its own, because the waiting page's reload would cut off the way to the next page.
        with page.context.browser.new_page() as visitor:
            visitor.goto(environment.url)
            console(f"workspaces/environment/{environment.id}/")
            for name, tab in {"waiting": visitor, "environment": page}.items():
                expect(tab.locator("body")).to_contain_text(cause)
                if environment is crashing:
                    expect(tab.locator("pre")).to_have_text("<b>no config</b>")
                picture(tab, f"{name}-{environment['name']}")
    stack.environment(name="healthy").becomes("active")
    console("pods/")
    picture(page, "pods")
    expect(page.locator("#pods tr", has_text="crashing").first).to_be_visible()
    expect(page.locator("#pods tr", has_text="The pod is ready").filter(has_text="healthy")).to_contain_text(
        re.compile(r"\d+ s\s+\d+ s")
    )


@only_local
def test_staff_disable_and_enable_a_project(stack, page, console):
    project = stack.api.create("projects", name="<i>Shop</i>")
    environment = stack.environment(project=project["id"]).becomes("active")
    console("projects/project/")
    page.get_by_role("link", name="<i>Shop</i>").click()
    act(page, "Disable", reason="Unpaid")
    expect(page.locator("#trace")).to_contain_text(re.compile(r"disabled\s+Unpaid\s+user:admin"))
    picture(page, "project")
    assert environment["status"] == "suspended"
    act(page, "Enable")
    assert stack.api.read(f"projects/{project['id']}")["enabled"]


@only_local
def test_an_environments_actions(stack, page, console):
    environment, sibling = (
        stack.environment(public=False).becomes("active"),
        stack.environment(name="production"),
    )
    assert page.goto(environment.url).status == 401
    picture(page, "private")
    address = f"workspaces/environment/{environment.id}/change/"
    console(address)
    assert not page.locator("#content-main").locator("input:visible, select, textarea").count(), (
        "No form edits it"
    )
    for label, status in [("Suspend", "suspended"), ("Wake", "active"), ("Restart", "active")]:
        act(page, label)
        environment.becomes(status)
        console(address)
    picture(page, "environment")
    act(page, "Publish", to="nobody")
    expect(page.locator("body")).to_contain_text("no other environment named 'nobody'")
    act(page, "Publish", to="production")
    eventually(lambda: sibling["publication"]["state"] == "done")
    console(address)
    act(page, "Open")
    expect(page.locator("body")).to_contain_text('"target": "/"')
    console(address)
    act(page, "Delete")
    assert [change["actor"] for change in environment.trace()].count("user:admin") == 4


@only_local
def test_every_other_page_opens(stack, page, console):
    picture(page, "index")
    lists = ["workspaces/environment", "catalog/template", "auth/user"]
    for path in lists + [f"projects/{name}" for name in ("project", "organization", "member", "apikey")]:
        assert console(f"{path}/").ok
        picture(page, path.replace("/", "-") + "-list")
        assert page.goto(stack.origin + page.locator("#result_list tbody a").last.get_attribute("href")).ok
        picture(page, path.replace("/", "-"))
    page.goto(f"{stack.origin}/api/v1/docs")
    expect(page.get_by_text("/api/v1/balance").first).to_be_visible()
    picture(page, "api-docs")


def test_with_the_runtime_down_the_pods_view_says_so(stack, page, console):
    with stack.proxy.failing("error") if stack.proxy else stack.frozen("node"):
        console("pods/")
    expect(page.get_by_role("alert")).to_contain_text("The runtime cannot be reached")
    picture(page, "pods-down")


@only_local
def test_jupyterlab_runs_a_cell_and_keeps_its_files(stack, page):
    template = stack.api.create("templates", **json.loads((ROOT / "examples/jupyterlab.json").read_text()))
    environment = stack.api.environment(template=template["name"])
    page.goto(environment.do("login")["url"])
    page.locator(".jp-LauncherCard[data-category=Notebook]").first.click(timeout=90_000)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle", timeout=60_000)
    page.locator(".jp-Notebook .cm-content").first.fill("open('answer', 'w').write('42'); print(6 * 7)")
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-OutputArea-output")).to_have_text("42")
    picture(page, "jupyterlab")
    page.close()
    environment.do("suspend")
    assert (
        stack.request(environment, "/api/contents/answer", headers={"Kimo-Token": stack.api.key}).json()[
            "content"
        ]
        == "42"
    )
