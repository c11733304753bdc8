import pytest

from tests.support.browser import picture


@pytest.fixture
def console(stack, page):
    """Signed in. Any request that fails, or leaves Kimo, fails the test."""
    trouble = []
    page.on(
        "request", lambda request: f"localhost:{stack.port}" in request.url or trouble.append(request.url)
    )
    page.on(
        "response",
        lambda answer: answer.status == 404 and "/static/" in answer.url and trouble.append(answer.url),
    )
    page.goto(stack.facts["Console"])
    picture(page, "login")
    username, password = stack.facts["Login"].split(" / ")
    page.get_by_label("Username").fill(username)
    page.locator("input[type=password]").fill(password)
    page.get_by_role("button", name="Log in").click()
    page.wait_for_url(stack.facts["Console"])
    yield lambda path: page.goto(stack.facts["Console"] + path)
    assert not [url for url in trouble if url.startswith("http")]
