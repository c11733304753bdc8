"""Behaviour that an external Redis can have, and the embedded Redis never has."""

import ssl
from contextlib import contextmanager

import kombu
import pytest
from redis import ReadOnlyError

from environments.kinds.workspaces import timers
from kimo.config import broker
from kimo.core import redis
from kimo.ops import diagnostics
from tests.support.waiting import free_port


@contextmanager
def configured(name, value):
    before = redis.client().config_get(name)[name]
    redis.client().config_set(name, value)
    try:
        yield
    finally:
        redis.client().config_set(name, before)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://127.0.0.1?db=3&protocol=2", (None, None, "3", False)),
        ("redis://[::1]:7000/2?password=a%2Fb", (None, "a/b", "2", False)),
        ("rediss://kimo:a%40b@127.0.0.1", ("kimo", "a@b", "0", {"ssl_cert_reqs": ssl.CERT_REQUIRED})),
        ("rediss://127.0.0.1/1?ssl_cert_reqs=none", (None, None, "1", {"ssl_cert_reqs": ssl.CERT_NONE})),
    ],
)
def test_celery_reads_the_url_as_the_client_does(url, expected):
    connection = kombu.Connection(broker.url(url))
    assert (connection.userid, connection.password, connection.virtual_host, connection.ssl) == expected


def test_a_connection_to_a_demoted_primary_is_closed(organization):
    client = redis.client()
    before = client.client_id()
    client.replicaof("127.0.0.1", free_port())
    try:
        with pytest.raises(ReadOnlyError):
            timers.extend([("env-a", "app", 1)])
    finally:
        client.replicaof("no", "one")
    assert client.client_id() != before


def test_no_timer_runs_out_while_none_can_be_extended(organization):
    assert timers.find_idle(["env-a"]) == {"env-a"}
    with configured("maxmemory", 1):
        assert timers.find_idle(["env-a"]) == set()


def test_the_doctor_warns_of_a_redis_that_evicts(organization):
    with configured("maxmemory-policy", "volatile-lru"), configured("maxmemory", "1gb"):
        check = next(diagnostics._check_redis())
    assert (check.status, "noeviction" in check.mend) == ("warning", True)
