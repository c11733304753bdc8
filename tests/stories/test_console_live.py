"""The console's pages in a real browser: they stay true, act once, fit the screen and work by keyboard."""

import re

import pytest
from playwright.sync_api import expect

from kimo.core.db.ids import random_label
from tests.support.api import Node
from tests.support.browser import confirm_action, expect_state, fill, log_in_as_member, press, save_screenshot
from tests.support.needs import only_local
from tests.support.waiting import eventually

pytestmark = only_local

LONG_NAME = "quarterly-revenue-forecast-dashboard-for-the-finance-department"
SCREENS = {"light": (1280, "light"), "dark": (1280, "dark"), "phone": (390, "light")}
# The elements that reach past the window's edge, and are not in a box that scrolls.
FIND_OVERFLOW = """() => [...document.querySelectorAll("#main *")].filter((element) => {
    const box = element.getBoundingClientRect();
    const boxes = ".overflow-x-auto:not(:has(.kimo-list)), .kimo-crumbs, .xterm, .one-line, .truncate";
    const isScrolled = element.parentElement.closest(boxes);
    return element.checkVisibility() && box.width > 1 && box.right > innerWidth + 1 && !isScrolled;
}).map((element) => element.outerHTML.slice(0, 100)).slice(0, 1)"""


def test_pages_and_lists_follow_changes_by_themselves(stack, page, console, receiver):
    instance = stack.api.instance(ttl_override=8)
    console(f"challenges/instance/{instance.id}/change/")
    expect(page.locator("#actions").get_by_role("button", name="Extend")).to_be_visible()
    expect_state(page, "Expired")
    expect(page.locator("#actions").get_by_role("button", name="Extend")).to_have_count(0)

    first = stack.api.volume(name=f"first-{(label := random_label(6))}")
    console(f"volumes/volume/?q={label}")
    page.get_by_label(f"Select first-{label}").check()
    stack.api.volume(name=f"second-{label}")
    expect(page.locator("#result_list tbody .kimo-pill")).to_have_text(["available"] * 2)
    expect(page.get_by_label(f"Select first-{label}")).to_be_checked()
    expect(page.get_by_label(f"Select second-{label}")).not_to_be_checked()
    first.delete()
    expect(page.locator("#result_list tbody tr")).to_have_count(1)

    webhook = stack.api.create("webhooks", url=receiver().url, events=["node.retired"])
    console(f"webhooks/webhook/{webhook['id']}/change/")
    confirm_action(page, "Ping")
    expect_state(page, "succeeded")


def test_a_page_and_a_dialog_say_when_kimo_does_not_answer(stack, page, console):
    session = stack.session()
    console(f"sandboxes/session/{session.id}/change/")
    press(page, "Run")
    fill(page.locator("#dialog"), command="echo once")
    submit = page.locator("#dialog").get_by_role("button", name="Run")

    page.context.set_offline(True)
    submit.click()
    expect(page.locator("#dialog")).to_contain_text("Kimo did not answer")
    expect(page.locator("#connection")).to_contain_text("Kimo does not answer. This page shows the state at")
    save_screenshot(page, "offline")
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_be_hidden()

    # This time the request arrives, and only its answer is lost.
    page.route("**/run/", lambda route: (route.fetch(), route.abort()), times=1)
    submit.click()
    eventually(lambda: stack.api.all(f"sessions/{session.id}/runs"))
    submit.click()
    expect(page.locator("#field-stdout")).to_contain_text("once")
    assert len(stack.api.all(f"sessions/{session.id}/runs")) == 1

    page.context.clear_cookies()
    expect(page.locator("#connection")).to_contain_text("no longer logged in")


def test_a_log_and_a_terminal_end_when_their_reader_loses_access(stack, page, console):
    member = stack.api.create("members", email=f"{random_label(6)}@example.com")
    console(f"projects/member/{member['id']}/change/")
    log_in_as_member(page)
    session = stack.session({"command": "while :; do echo tick; sleep 0.2; done", "ports": []})
    console(f"sandboxes/session/{session.id}/logs/")
    expect(page.locator("#log")).to_contain_text("tick\ntick")
    terminal = page.context.browser.new_page(storage_state=page.context.storage_state())
    terminal.goto(page.url.replace("/logs/", "/terminal/"))
    terminal.get_by_role("button", name="Open a terminal").click()
    expect(terminal.locator("#stream-status")).to_have_text("Connected")

    stack.api.delete(f"members/{member['id']}")
    for each in (page, terminal):
        expect(each.locator("#stream-status")).to_contain_text("no longer logged in")


def test_an_environment_is_edited_and_its_terminal_left_with_the_keyboard_alone(stack, page, console):
    environment = stack.environment(name=f"keys-{random_label(6)}").becomes("active")

    def tab_to(text):
        for _ in range(80):
            page.keyboard.press("Tab")
            label = "(each => (each.labels?.[0] ?? each).innerText || each.ariaLabel)(document.activeElement)"
            if (page.evaluate(label) or "").strip() == text:
                return
        pytest.fail(f"The Tab key does not reach {text!r}")

    def activate(text):
        tab_to(text)
        page.keyboard.press("Enter")

    console("workspaces/environment/")
    activate("Skip to the content")
    activate(environment["name"])
    page.wait_for_url("**/change/")
    activate("More"), activate("Delete")
    expect(page.locator("#dialog")).to_contain_text("all its files")
    page.keyboard.press("Escape")
    expect(page.locator("#more summary")).to_be_focused()
    activate("Edit")
    expect(page.get_by_label("Name")).to_be_focused()
    tab_to("Public"), page.keyboard.press("Space")
    expect(page.get_by_label("Public")).not_to_be_checked()
    activate("Save")
    expect(page.locator("#messages")).to_have_text("Saved.")
    assert not environment["public"]

    activate("Terminal")
    page.wait_for_url("**/terminal/")
    expect(page.locator("#terminal textarea")).to_be_attached()
    activate("Open a terminal")
    expect(page.locator("#terminal textarea")).to_be_focused()
    page.keyboard.press("Control+.")
    expect(page.get_by_role("button", name="Open a terminal")).to_be_focused()
    activate("End this terminal"), activate("End")
    expect(page.locator("#stream-status")).to_contain_text("The terminal has ended")
    activate("admin"), activate("Dark")
    expect(page.locator("html")).to_have_class(re.compile("dark"))


def test_every_page_fits_a_phone_and_a_laptop(stack, page, console, receiver):
    api = stack.api
    api.create("webhooks", url=f"{receiver().url}/{LONG_NAME}")
    template = api.template(pool_size=1)["name"]
    api.create("launch-links", template=template), api.volume(name=f"data-{random_label(6)}")
    (
        api.create("sign-in-rules", group=random_label(6)),
        api.create("credits", organization=api.read("me")["organization"], amount="1", reason="Welcome"),
    )
    api.instance(template=template).becomes("Running")
    environment = api.environment(template=template, name=LONG_NAME).becomes("active")
    session = api.session(template=template).becomes("running")
    session.run("ls -l; echo hello"), session.snapshot()
    eventually(lambda: api.all("usage", subject=environment.id))
    assert Node.named(api, "local")["state"] == "ready"

    def hrefs(selector):
        return page.locator(selector).evaluate_all("links => links.map((link) => link.href)")

    overflowing, seen = {}, set()

    def visit(url):
        if url in seen:
            return False
        seen.add(url)
        assert page.goto(url).ok, url
        name = "-".join(re.findall(r"/([a-z_]+)(?=/)", url.partition("/admin")[2])) or "overview"
        for screen, (width, scheme) in SCREENS.items():
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            page.evaluate("scheme => document.documentElement.className = scheme", scheme)
            save_screenshot(page, f"page-{name}-{screen}", full_page=True)
            if elements := page.evaluate(FIND_OVERFLOW):
                overflowing[f"{name} at {width} px"] = elements
        return True

    console("")
    for url in hrefs("#nav-sidebar-apps a[href^='/admin/']"):
        visit(url)
        for linked in [*hrefs(".kimo-new a"), *hrefs("#result_list tbody th a")[:1]]:
            if visit(linked):
                for tab in hrefs("#object-header .kimo-tabs a"):
                    visit(tab)
    assert not overflowing, "\n".join(f"{page}: {html!r}" for page, html in overflowing.items())
    assert len(seen) > 60
