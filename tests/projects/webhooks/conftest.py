import pytest

from tests.support.runtimes import run_due


@pytest.fixture
def send_due():
    """What the tick and the courier do, in this thread."""
    return lambda: run_due("delivery")


@pytest.fixture
def hook(api, receiver):
    """A webhook for the events of projects, with its receiver."""

    def make(events=("project.*",), **options):
        server = receiver(**options)
        made = api.create("webhooks", url=server.url, events=list(events))
        server.id, server.secret, server.path = made["id"], made["secret"], f"webhooks/{made['id']}"
        server.deliveries = lambda **query: api.all(f"{server.path}/deliveries", limit=1000, **query)
        return server

    return make
