"""Helpers for browser tests. Set KIMO_TEST_SCREENSHOTS to a folder to keep a screenshot of each page."""

import os

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def save_screenshot(page, name):
    if folder := os.environ.get("KIMO_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", animations="disabled")


def confirm_action(page, label, *, answer=None, **fields):
    """Click an action's button and confirm its dialog.

    With `answer`, assert that the dialog stays open and shows that text.
    """
    page.get_by_role("link", name=label, exact=True).click()
    dialog = page.locator("#dialog")
    for name, value in fields.items():
        dialog.locator(f"input[name={name}], textarea[name={name}]").fill(value)
    button = dialog.get_by_role("button", name=label, exact=True)
    expect(button).to_be_visible()
    save_screenshot(page, f"dialog-{label}")
    if answer:
        button.click()
        expect(dialog).to_contain_text(answer)
        page.keyboard.press("Escape")
    else:
        with page.expect_navigation():
            button.click()


def submit_create_form(page, **fields):
    """Fill in the open form, and submit it."""
    for name, value in fields.items():
        field = page.locator(f"[name={name}]")
        field.select_option(label=value) if name in ("project", "template") else field.fill(value)
    with page.expect_navigation():
        page.get_by_role("button", name="Create").click()
