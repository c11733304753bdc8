"""Helpers for browser tests. Set KIMO_TEST_SCREENSHOTS to a folder to keep a screenshot of each page."""

import os
import re

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def save_screenshot(page, name, **options):
    if folder := os.environ.get("KIMO_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", animations="disabled", **options)


def press(page, label):
    """Click one of the buttons at the top of an object's page, also if it is in the menu "More"."""
    actions = page.locator("#actions")
    button = actions.get_by_role("button", name=label, exact=True, include_hidden=True)
    expect(button).to_be_attached()
    if not button.is_visible():
        actions.get_by_text("More", exact=True).click()
    button.click()


def fill(form, **fields):
    """Fill in a form's fields by name. A list is chosen from by its text, and boxes by their values."""
    for name, value in fields.items():
        field = form.locator(f'[name="{name}"]').first
        if name == "archive":
            form.locator("[data-archive]").set_input_files(value)
            continue
        expect(field).to_be_attached()
        if not field.is_visible():
            form.get_by_text("More settings").click()
        if isinstance(value, bool):
            field.set_checked(value)
        elif isinstance(value, list):
            for box in form.locator(f'[name="{name}"]').all():
                box.set_checked(box.get_attribute("value") in value)
        elif field.evaluate("field => field.tagName") == "SELECT":
            option = field.locator("option", has_text=re.compile(f"^{re.escape(value)}($|,| in )")).first
            field.select_option(option.get_attribute("value"))
        else:
            field.fill(value)


def confirm_action(page, label, *, answer=None, **fields):
    """Click an action's button and confirm its dialog.

    With `answer`, assert that the dialog stays open and shows that text, and return the secret in it, if any.
    """
    press(page, label)
    dialog = page.locator("#dialog")
    fill(dialog, **fields)
    button = dialog.locator(".kimo-buttons button:not([type])")
    expect(button).to_be_visible()
    save_screenshot(page, f"dialog-{label}")
    if not answer:
        with page.expect_navigation(timeout=90_000):
            button.click()
        return None
    button.click()
    expect(dialog).to_contain_text(answer)
    secrets = dialog.locator("#secret").all_inner_texts()
    page.keyboard.press("Escape")
    return "".join(secrets)


def submit_create_form(page, **fields):
    """Fill in the open form, and submit it."""
    form = page.locator("form[data-once]")
    if organization := fields.pop("organization", None):
        choose_organization(page, organization)
    fill(form, **fields)
    with page.expect_navigation(timeout=90_000):
        form.locator("button.primary").click()


def choose_organization(page, name, **options):
    """Choose the organization of a creation form, if the user has several, and wait for its lists."""
    if (chooser := page.locator("#organization")).count():
        chooser.select_option(label=name)
        expect(page.locator("form[data-once]")).not_to_contain_text("Choose an organization first")
        expect(chooser).not_to_have_class(re.compile("htmx-request"))


def go_to(page, name, **options):
    """Follow a link in the sidebar."""
    with page.expect_navigation():
        page.locator("#nav-sidebar-apps").get_by_role("link", name=name, exact=True).click()


def expect_state(page, state):
    """Wait, without reloading, until the object's page shows that state."""
    expect(page.locator("#field-state_label .kimo-pill").first).to_have_text(state, timeout=60_000)


def log_in_as_member(page):
    """On a member's page, as staff, get their password link. Then follow it, and so become that member."""
    link = confirm_action(page, "Password link", answer="It works once")
    page.context.clear_cookies()
    page.goto(link)
    for field in page.locator("input[type=password]").all():
        field.fill("correct horse")
    page.get_by_role("button", name="Save and log in").click()
    expect(page.locator("#overview")).to_be_visible()
