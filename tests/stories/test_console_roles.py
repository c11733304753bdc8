"""An admin, an owner and a member do their daily work in a real browser, with no call to the API."""

import io
import re
import zipfile

import pytest
from playwright.sync_api import expect

from kimo.core.db.ids import random_label
from tests.support.browser import (
    choose_organization,
    confirm_action,
    expect_state,
    fill,
    go_to,
    log_in_as_member,
    press,
    save_screenshot,
    submit_create_form,
)
from tests.support.needs import only_local

KIMO_YAML = """
name: shop
command: echo "serving $GREETING"; exec python3 -u -m http.server $PORT -b $HOST
ports: [{port: 8000}]
env_file: .env
"""


@pytest.fixture(autouse=True)
def no_api_calls(page):
    calls = []
    page.on("request", lambda request: "/api/" in request.url and calls.append(request.url))
    yield
    assert not calls


def add_organization(page):
    go_to(page, "Organizations")
    page.get_by_role("link", name="New organization").click()
    submit_create_form(page, name=(name := f"Lab {random_label(6)}"))
    return name


def become(page, console, role):
    """As staff, make an organization with one member of that role. Then log in as them."""
    console("")
    add_organization(page)
    page.get_by_role("link", name="Add a member").click()
    submit_create_form(page, email=f"{role}-{random_label(6)}@example.com", role=role.capitalize())
    log_in_as_member(page)


def app_archive(text):
    """Return a zip of an app's folder, as a file chooser takes it."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("shop/kimo.yaml", KIMO_YAML)
        archive.writestr("shop/.env", "TOKEN=hush-hush-hush\n")
        archive.writestr("shop/index.html", text)
    return {"name": "shop.zip", "mimeType": "application/zip", "buffer": content.getvalue()}


def open_tab(page, name):
    with page.expect_navigation():
        page.locator("#object-header").get_by_role("link", name=name, exact=True).click()


def run_in_terminal(page, command, output):
    open_tab(page, "Terminal")
    page.get_by_role("button", name="Open a terminal").click()
    expect(page.locator("#stream-status")).to_have_text("Connected", timeout=60_000)
    page.keyboard.type(f"{command}\n")
    expect(page.locator("#terminal")).to_contain_text(output)


def read_app(page):
    """Open the environment's app, and return its text after going back to the environment's page."""
    address = page.url
    press(page, "Open")
    expect(body := page.locator("body")).to_have_text(re.compile(r"^version \d$"), timeout=60_000)
    text = body.inner_text()
    page.goto(address)
    return text


def expect_update(page, cause):
    newest_is_done = re.compile(rf"^\s*{cause}\s+done")
    expect(page.locator("#updates tbody")).to_contain_text(newest_is_done, timeout=90_000)
    expect_state(page, "active")


def test_a_member_deploys_an_app_and_works_on_it(stack, page, console):
    become(page, console, "member")
    go_to(page, "Environments")
    page.get_by_role("link", name="Deploy an archive").click()
    submit_create_form(page, archive=app_archive("version 1"), name="shop", public=True, env="GREETING=hello")
    expect_state(page, "active")
    assert read_app(page) == "version 1"
    confirm_action(page, "Edit", public=False)
    expect(page.locator("#field-access")).to_contain_text("Members")

    open_tab(page, "Logs")
    expect(page.locator("#log")).to_contain_text("serving hello")
    run_in_terminal(page, "echo $((6 * 7)) ${#TOKEN} | tee notes.txt", "42 14")
    page.reload()
    expect(page.locator("#terminal")).to_contain_text("42 14")
    save_screenshot(page, "terminal")

    open_tab(page, "Files")
    with page.expect_download() as download:
        page.get_by_role("link", name="notes.txt").click()
    assert download.value.path().read_text() == "42 14\n"
    content = bytes(range(256)) * 20_000
    chosen = {"name": "<b>é & 100%.bin", "mimeType": "application/octet-stream", "buffer": content}
    page.locator("#upload").set_input_files(chosen)
    with page.expect_download() as download:
        page.get_by_role("link", name=chosen["name"]).click()
    assert download.value.path().read_bytes() == content
    page.locator("#upload").set_input_files(chosen | {"buffer": b"short"})
    page.get_by_role("button", name="Replace").click()
    expect(page.locator("article", has_text=chosen["name"])).to_contain_text("5 bytes")
    save_screenshot(page, "files")
    page.get_by_label(f"Delete {chosen['name']}").click()
    page.locator("#confirm").get_by_role("button", name="Delete").click()
    expect(page.locator("#files article", has_text=".bin")).to_have_count(0)

    open_tab(page, "Overview")
    expect(page.locator("#chart-memory strong")).to_have_text(re.compile(r"\d.*B"))
    expect(page.locator("#chart-cpu polygon").first).to_be_attached()
    confirm_action(page, "Snapshot", name="monday")
    expect_state(page, "ready")
    page.locator("#field-source a").click()
    confirm_action(page, "Deploy", archive=app_archive("version 2"))
    expect_update(page, "deploy")
    assert read_app(page) == "version 2"
    save_screenshot(page, "environment-deployed")
    confirm_action(page, "Roll back")
    expect_update(page, "rollback")
    assert read_app(page) == "version 1"

    address = page.url
    page.get_by_role("link", name="monday").click()
    with page.expect_navigation():
        press(page, "Start a session")
    submit_create_form(page)
    expect_state(page, "running")
    confirm_action(page, "Run", command="cat notes.txt")
    expect(page.locator("#field-stdout")).to_contain_text("42 14")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == "42 14\n"
    page.locator("#field-where a").click()
    confirm_action(page, "Stop")
    expect_state(page, "stopped")

    page.goto(address)
    confirm_action(page, "Suspend")
    expect_state(page, "suspended")
    open_tab(page, "Files")
    expect(page.get_by_role("link", name="notes.txt")).to_be_visible(timeout=60_000)
    expect(page.locator("#workload-state")).to_have_text("suspended")
    confirm_action(page, "Delete")
    expect(page.locator("#workload-state")).to_have_text("deleted")


def test_an_owner_sets_up_a_contest_and_looks_into_an_instance(stack, page, console, receiver):
    become(page, console, "owner")
    go_to(page, "Projects")
    page.get_by_role("link", name="New project").click()
    submit_create_form(page, name="finals")
    confirm_action(page, "Set limits", **{"quota.workloads": "1"})
    page.locator("#field-organization a").click()
    page.get_by_role("link", name="Add a member").click()
    submit_create_form(page, email=(email := f"{random_label(6)}@example.com"), limited=True)
    page.locator("#field-organization a").click()
    page.locator("#members article", has_text=email).get_by_role("button", name="Remove").click()
    page.locator("#dialog").get_by_role("button", name="Remove").click()
    expect(page.locator("#members article")).to_have_count(1)

    go_to(page, "Webhooks")
    page.get_by_role("link", name="Create the first").click()
    submit_create_form(page, url="http://127.0.0.1:1/wrong", events=["instance.running"])
    secret = page.locator("#secret").inner_text()
    page.reload()
    expect(page.locator("#secret")).to_have_text(secret)
    page.get_by_role("link", name="Done").click()
    page.locator("#result_list tbody th a").click()  # This fails if the reload has made a second one.
    scoreboard, webhook = receiver(), page.url
    confirm_action(page, "Edit", url=scoreboard.url)
    confirm_action(page, "Disable")

    go_to(page, "Templates")
    page.get_by_role("link", name="New template").click()
    command = "echo first; exec python3 -u -m http.server $PORT -b $HOST"
    submit_create_form(page, name="pwn", command=command, ports="8000", ttl="20m")
    expect_state(page, "ready")
    confirm_action(page, "New version", command=command.replace("first", "second"))
    expect_state(page, "ready")
    go_to(page, "Instances")
    page.get_by_role("link", name="New instance").click()
    submit_create_form(page, project="finals", template="pwn", team="red")
    expect_state(page, "Running")
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"0:19:\d\d"))
    page.get_by_text("Show", exact=True).click()
    flag = page.locator("#field-hidden_flag details").inner_text().removeprefix("Show").strip()
    open_tab(page, "Logs")
    expect(page.locator("#log")).to_contain_text("second")
    run_in_terminal(page, 'echo "is $FLAG"', f"is {flag}")
    open_tab(page, "Overview")
    expect(page.locator("#chart-memory strong")).to_have_text(re.compile(r"\d.*B"))
    instance = page.url

    go_to(page, "Overview")
    expect(page.locator("#problems article", has_text="finals")).to_contain_text("quota is used up")
    page.goto(webhook)
    confirm_action(page, "Enable")
    expect(page.locator("#missed article")).to_contain_text(["instance.running"])
    save_screenshot(page, "webhook-missed")
    confirm_action(page, "Replay missed")
    expect(page.locator("#deliveries tbody tr")).to_contain_text(["succeeded"])
    assert scoreboard.types() == ["instance.running"]

    page.goto(instance)
    confirm_action(page, "Delete")
    go_to(page, "Prices")
    expect(page.locator("#result_list")).to_contain_text("tier1.instance_s")


@only_local
def test_an_admin_adds_a_tenant_and_takes_a_node_out_of_service(stack, page, console):
    console("")
    first = add_organization(page)
    confirm_action(page, "Set quota", **{"quota.cpu": "4"})
    expect(page.locator("#field-quota_use")).to_contain_text("CPUs: 0 of 4")
    confirm_action(page, "Give credit", amount="5", reason="Welcome")

    go_to(page, "Organizations")
    page.get_by_role("link", name="New organization").click()
    fill(page.locator("#content"), name=first)
    with page.expect_navigation():
        page.get_by_role("button", name="Create").dblclick()
    second_id = page.locator("#field-id dd").inner_text().strip()
    go_to(page, "Members")
    page.get_by_role("link", name="New member").click()
    expect(page.locator("#organization")).to_have_value("")
    expect(page.locator("#organization option", has_text=first)).to_have_count(2)
    page.get_by_label("Email").fill(email := f"{random_label(6)}@example.com")
    choose_organization(page, f"{first} ({second_id})")
    expect(page.get_by_label("default")).to_be_visible()
    save_screenshot(page, "new-member")
    submit_create_form(page)
    expect(page.locator("#field-person")).to_contain_text(email)

    go_to(page, "Prices")
    page.get_by_role("link", name="New price").click()
    submit_create_form(page, meter="tier3.session_s", unit_price="7", starts_at="2100-01-01 00:00")
    confirm_action(page, "Change price", unit_price="0.7")
    expect(page.locator(".kimo-fields")).to_contain_text(re.compile(r"0\.70 USD.*coming", re.S))
    confirm_action(page, "Withdraw")

    go_to(page, "Nodes")
    page.get_by_role("link", name="local", exact=True).click()
    node = page.url
    try:
        confirm_action(page, "Cordon")
        go_to(page, "Overview")
        expect(page.locator("#outages")).to_contain_text("No node takes work")
        expect(
            page.locator("#problems article", has=page.get_by_role("link", name="local", exact=True))
        ).to_contain_text("cordoned")
        save_screenshot(page, "front-cordoned")
    finally:
        page.goto(node)
        confirm_action(page, "Uncordon")
    expect_state(page, "ready")
    expect(page.locator("#outages")).not_to_contain_text("No node takes work")
