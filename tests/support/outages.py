"""Simulates outages of Redis and PostgreSQL for this process."""

import socket
import tempfile
from contextlib import contextmanager
from unittest import mock

from django.db import OperationalError, connection
from django.test import override_settings

from kimo.core import best_effort, redis


@contextmanager
def without_redis(*, hanging=False):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as silent:
        if hanging:
            silent.bind(f"{folder}/redis")
            silent.listen(100)
        redis.client.cache_clear()
        try:
            with override_settings(REDIS_URL=f"unix://{folder}/redis"):
                yield
        finally:
            redis.client.cache_clear()
            best_effort.skip_until = 0


@contextmanager
def without_database():
    """Make connecting fail with the pool's error, but without the pool's wait."""
    connection.close()
    with mock.patch.object(connection, "connect", side_effect=OperationalError("couldn't get a connection")):
        yield
