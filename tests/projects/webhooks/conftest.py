import pytest

from tests.support.runtimes import run_due


@pytest.fixture
def send_due():
    """Return a function that sends the due deliveries in this thread, as the tick and the courier would."""
    return lambda: run_due("delivery")


@pytest.fixture
def hook(api, receiver):
    """Return a function that creates a webhook, by default for project events, and returns its receiver."""

    def make(events=("project.*",), **options):
        server = receiver(**options)
        made = api.create("webhooks", url=server.url, events=list(events))
        server.id, server.secret, server.path = made["id"], made["secret"], f"webhooks/{made['id']}"
        server.deliveries = lambda **query: api.all(f"{server.path}/deliveries", limit=1000, **query)
        return server

    return make
