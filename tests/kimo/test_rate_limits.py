import io
import json
import re
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from environments.kinds.sandboxes.models import Session
from kimo.cli import client
from kimo.cli.errors import CliError
from kimo.cli.transfer import RemotePath, Transfer
from kimo.config import BadSetting, operating
from kimo.core import best_effort, redis
from projects.models import Project
from tests.billing.conftest import BY, POD
from tests.support.api import status_and_code, wsgi_handler
from tests.support.cli import Cli, serving
from tests.support.ctfd import Plugin, status_and_grpc_code
from tests.support.metrics import scrape
from tests.support.outages import without_redis
from tests.support.runtimes import row_of

ROUTES = ["api/v1/me", "e2b/v2/sandboxes", "ctfd/healthcheck"]


def call(api, route, secret=None, address="127.0.0.1"):
    headers = {"Authorization": f"Bearer {secret or api.key}", "X-Forwarded-For": address}
    return api.get(httpx.URL(f"{api.origin}/{route}"), headers=headers)


def test_a_key_has_one_rate_limit_across_all_apis_and_each_uses_its_own_error_format(
    api, other_org_api, staff, settings
):
    settings.KEY_RATE = (3, 600)
    assert [call(api, route).status_code for route in ROUTES] == [200] * 3
    own, e2b, ctfd = refused = [call(api, route) for route in ROUTES]
    assert all(0 < int(each.headers["Retry-After"]) <= 600 and each.status_code == 429 for each in refused)
    assert (status_and_code(own)[1], e2b.json()["code"], ctfd.json()["code"]) == ("rate_limited", 429, 8)
    assert ("3 calls in 600 s" in own.text, "Should-Retry" in e2b.headers) == (True, False)
    assert call(other_org_api, ROUTES[0]).status_code == 200
    assert scrape(staff)["rate_limited_total", "key"] == 3
    window = f"kimo:rate:key:{api.key_id}"
    assert 0 < redis.client().ttl(window) <= 600
    redis.client().delete(window)
    assert call(api, ROUTES[0]).status_code == 200


@pytest.mark.parametrize("route", [*ROUTES, "e2b/sandbox/health", "metrics"])
def test_an_address_that_keeps_failing_is_refused_but_its_good_keys_work(api, settings, route):
    settings.FAILURE_RATE = (2, 600)
    # The client chooses the X-Forwarded-For entries before the gateway's own, so they do not count.
    answers = [call(api, route, "wrong", f"192.0.2.{n}, 127.0.0.1") for n in range(3)]
    assert [each.status_code for each in answers] == [401, 401, 429]
    assert int(answers[-1].headers["Retry-After"]) > 0
    assert call(api, route, "wrong", "127.0.0.2").status_code == 401
    assert call(api, ROUTES[0]).status_code == 200


@pytest.mark.parametrize("hanging", [False, True])
def test_without_redis_every_call_goes_through(api, settings, monkeypatch, hanging):
    settings.KEY_RATE = settings.FAILURE_RATE = (1, 600)
    monkeypatch.setattr(redis, "TIMEOUT_S", 0.05)
    with without_redis(hanging=hanging):
        assert [call(api, ROUTES[0], secret).status_code for secret in [None, "wrong"] * 2] == [200, 401] * 2
        assert bool(best_effort.skip_until) == hanging, "Only the first call waits for a hanging Redis"


def test_common_spellings_of_a_rate_are_parsed(monkeypatch):
    def read(text):
        monkeypatch.setenv("KIMO_KEY_RATE", text)
        return operating.rate("KIMO_KEY_RATE", "5/s")

    spellings = {"": (5, 1), "600": (600, 60), "9 / Minute": (9, 60), "100/10s": (100, 10), "OFF": None}
    assert {text: read(text) for text in spellings} == spellings
    for text in ("fast", "-1/min", "5/0s", "5/fortnight"):
        with pytest.raises(BadSetting, match=r"KIMO_KEY_RATE is not valid\. It must be a rate"):
            read(text)


@pytest.fixture
def limited(api, settings):
    """Serve Kimo with the key's rate limit used up. `pause` replaces sleeping, and resets the limit."""
    settings.KEY_RATE, pauses = (1, 30), []

    def pause(seconds):
        pauses.append(seconds), redis.client().delete(f"kimo:rate:key:{api.key_id}")

    with serving(wsgi_handler()) as url:
        api.read("me")
        yield SimpleNamespace(url=url, pause=pause, pauses=pauses)


def test_the_cli_waits_for_retry_after_unless_it_is_too_long(api, limited, settings, monkeypatch):
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=limited.pause, monotonic=time.monotonic))
    kimo = Cli(limited.url, api.key)
    assert re.search(
        r"1 calls in 30 s\. Try again in \d+ s\. Waiting", kimo("projects", "create", "new").stderr
    )
    assert (Project.objects.filter(name="new").count(), 0 < limited.pauses.pop() <= 30) == (1, True)

    redis.client().set(f"kimo:rate:key:{api.key_id}", 1, ex=3600)
    assert "Try again in 3" in kimo.error("projects", "list")
    settings.KEY_RATE = None
    Project.objects.update(max_sessions=0)
    assert "session" in kimo.error("sessions", "create", "base")
    assert limited.pauses == []


@pytest.mark.parametrize("is_pipe", [False, True])
def test_a_file_is_sent_again_from_its_start_and_a_pipe_is_not(monkeypatch, is_pipe):
    bodies = []

    def proxy(environ, start_response):
        bodies.append(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        start_response("200 OK" if bodies[1:] else "429 Too Many Requests", [("Retry-After", "0")])
        return [b"{}"]

    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=lambda _: None))
    source = io.BytesIO(b"content")
    source.seekable = lambda: not is_pipe
    with serving(proxy) as url:
        monkeypatch.setenv("KIMO_URL", url), monkeypatch.setenv("KIMO_API_KEY", "key")
        copy = Transfer(client.Api())
        with pytest.raises(CliError, match="limits the rate") if is_pipe else nullcontext():
            copy.upload_stream(source, RemotePath("sessions/ses-1", "file"), 7)
    assert (bodies, copy.totals.bytes) == ([b"content"] * (1 if is_pipe else 2), 7)


def test_the_e2b_sdk_waits_for_retry_after_or_raises_its_own_error(api, limited, settings, monkeypatch):
    import e2b

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    connection = {
        "api_key": api.key,
        "api_url": f"{limited.url}/e2b",
        "sandbox_url": f"{limited.url}/e2b/sandbox",
    }
    redis.client().set(window := f"kimo:rate:key:{api.key_id}", 1, px=900)
    assert e2b.Sandbox.list(**connection).next_items() == []

    settings.KEY_RATE = None
    row_of(session := api.session()).transition_to(Session.mark_running, pod=POD, guest=None, **BY)
    sandbox = e2b.Sandbox.connect(session.id, **connection)
    settings.KEY_RATE = (1, 600)
    redis.client().set(window, 1, ex=600)
    for attempt in (
        sandbox.get_info,
        partial(sandbox.files.read, "a"),
        partial(sandbox.commands.run, "true"),
    ):
        with pytest.raises(e2b.RateLimitException, match="Try again in"):
            attempt()


def test_ctfd_does_not_mistake_a_rate_limited_list_for_an_empty_list(api, limited):
    """An empty list would let a team launch more instances than its mana allows."""
    assert status_and_grpc_code(Plugin(api).get("instance"), "Try again in") == (429, 8)
    with pytest.raises(json.JSONDecodeError):
        Plugin(api).all("instance", sourceId="7")
