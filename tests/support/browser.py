"""Set KIMO_TEST_SCREENSHOTS to a folder to keep a picture of each page."""

import os

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def picture(page, name):
    if folder := os.environ.get("KIMO_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", animations="disabled")


def act(page, label, **fields):
    page.get_by_role("link", name=label, exact=True).click()
    for name, value in fields.items():
        page.locator(f"input[name={name}]").fill(value)
    button = page.get_by_role("button", name=label, exact=True)
    expect(button).to_be_visible()
    picture(page, f"dialog-{label}")
    with page.expect_navigation():
        button.click()
