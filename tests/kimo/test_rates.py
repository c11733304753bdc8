import httpx
import pytest

from kimo.config import BadSetting, operating
from kimo.core import best_effort, redis
from tests.support.api import refusal
from tests.support.metrics import scrape
from tests.support.outages import without_redis

DOORS = ["api/v1/me", "e2b/v2/sandboxes", "ctfd/healthcheck"]


def call(api, door, secret=None, address="127.0.0.1"):
    headers = {"Authorization": f"Bearer {secret or api.key}", "X-Forwarded-For": address}
    return api.get(httpx.URL(f"{api.origin}/{door}"), headers=headers)


def test_a_key_has_one_allowance_at_all_doors_and_each_refuses_in_its_own_way(api, stranger, staff, settings):
    settings.KEY_RATE = (3, 600)
    assert [call(api, door).status_code for door in DOORS] == [200] * 3
    own, e2b, ctfd = refused = [call(api, door) for door in DOORS]
    assert all(0 < int(each.headers["Retry-After"]) <= 600 and each.status_code == 429 for each in refused)
    assert (refusal(own)[1], e2b.json()["code"], ctfd.json()["code"]) == ("rate_limited", 429, 8)
    assert ("3 calls in 600 s" in own.text, "Should-Retry" in e2b.headers) == (True, False)
    assert call(stranger, DOORS[0]).status_code == 200
    assert scrape(staff)["rate_limited_total", "key"] == 3
    window = f"kimo:rate:key:{api.key_id}"
    assert 0 < redis.client().ttl(window) <= 600
    redis.client().delete(window)
    assert call(api, DOORS[0]).status_code == 200


@pytest.mark.parametrize("door", [*DOORS, "e2b/sandbox/health", "metrics"])
def test_an_address_that_keeps_failing_is_refused_but_its_good_keys_work(api, settings, door):
    settings.FAILURE_RATE = (2, 600)
    # What stands before the gateway's own entry is the sender's to choose, and does not count.
    answers = [call(api, door, "wrong", f"192.0.2.{n}, 127.0.0.1") for n in range(3)]
    assert [each.status_code for each in answers] == [401, 401, 429]
    assert int(answers[-1].headers["Retry-After"]) > 0
    assert call(api, door, "wrong", "127.0.0.2").status_code == 401
    assert call(api, DOORS[0]).status_code == 200


@pytest.mark.parametrize("hanging", [False, True])
def test_without_redis_every_call_goes_through(api, settings, monkeypatch, hanging):
    settings.KEY_RATE = settings.FAILURE_RATE = (1, 600)
    monkeypatch.setattr(redis, "TIMEOUT_S", 0.05)
    with without_redis(hanging=hanging):
        assert [call(api, DOORS[0], secret).status_code for secret in [None, "wrong"] * 2] == [200, 401] * 2
        assert bool(best_effort.resting_until) == hanging, "Only the first call waits for one that hangs"


def test_a_rate_is_read_as_people_write_it(monkeypatch):
    def read(text):
        monkeypatch.setenv("KIMO_KEY_RATE", text)
        return operating.rate("KIMO_KEY_RATE", "5/s")

    spellings = {"": (5, 1), "600": (600, 60), "9 / Minute": (9, 60), "100/10s": (100, 10), "OFF": None}
    assert {text: read(text) for text in spellings} == spellings
    for text in ("fast", "-1/min", "5/0s", "5/fortnight"):
        with pytest.raises(BadSetting, match=r"KIMO_KEY_RATE is not valid\. It must be a rate"):
            read(text)
