import httpx
import pytest

from tests.support.api import LOOPBACK_OPTIONS


def call(environment, path="/", method="GET", **options):
    return httpx.request(method, environment.do("ensure")["upstream"] + path, **LOOPBACK_OPTIONS, **options)


@pytest.fixture
def active(api, runtime):
    return runtime.settle(api.environment(), "active")
