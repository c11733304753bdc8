import re

import pytest

from tests.support.browser import save_screenshot
from tests.support.e2b import sdk_variables

logins = {}  # Checking a password is slow on purpose, so it is done once for each stack.


@pytest.fixture
def agent_api(stack, monkeypatch):
    """Return an API client for a new organization, and point the E2B SDK at that organization."""
    api = stack.api.with_new_key(organization=stack.api.create("organizations", name="Agents")["id"])
    for name, value in sdk_variables(stack, api.key).items():
        monkeypatch.setenv(name, value)
    return api


@pytest.fixture
def console(stack, page):
    """Sign in, and yield a function that opens a console page.

    The test fails on a request that leaves Kimo, a missing static file, or a script error in the console.
    """
    bad_urls, errors = [], []
    page.on(
        "request", lambda request: f"localhost:{stack.port}" in request.url or bad_urls.append(request.url)
    )
    page.on(
        "response",
        lambda answer: answer.status == 404 and "/static/" in answer.url and bad_urls.append(answer.url),
    )
    page.on("pageerror", lambda error: "/admin/" in page.url and errors.append(error.stack))
    if stack not in logins:
        page.goto(stack.summary["Console"])
        save_screenshot(page, "login")
        username, password = stack.summary["Login"].split(" / ")
        page.get_by_label("Username").fill(username)
        page.locator("input[type=password]").fill(password)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url(stack.summary["Console"])
        logins[stack] = page.context.cookies()
    page.context.add_cookies(logins[stack])
    own_organization = stack.api.read("me")["organization"]

    def open_page(path):
        """Open a page. A creation form gets the API key's organization, since other tests add more."""
        query = f"?organization={own_organization}" if re.search(r"/add/(\w+/)?$", path) else ""
        return page.goto(stack.summary["Console"] + path + query)

    yield open_page
    assert not errors
    assert not [url for url in bad_urls if url.startswith("http")]
