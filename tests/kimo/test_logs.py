"""Logging, tested in this process."""

import json
import logging
from contextlib import suppress

import pytest
from django.contrib.auth.models import User
from django.db import transaction

from kimo.core import redis
from kimo.core.observability import logs
from kimo.core.scheduling import controllers
from projects import passwords
from projects.models import Project
from tests.support.api import Api
from tests.support.asgi import AsgiTransport
from tests.support.logs import captured_logs


@pytest.fixture
def web(api):
    with AsgiTransport() as transport:
        yield Api(api.origin, api.key, transport)


def test_a_request_its_changes_and_its_tasks_share_an_id(web, api):
    template = api.template()["name"]
    redis.client().delete("celery")
    with captured_logs() as lines:
        made = web.post("environments", json={"template": template}, headers={"X-Request-Id": "mine-1"})
    change, request = lines
    assert made.headers["X-Request-Id"] == change["request_id"] == request["request_id"] == "mine-1"
    assert (change["object_id"], change["to"]) == (made.json()["id"], "starting")
    assert (request["method"], request["path"], request["status"]) == ("POST", "/api/v1/environments", 201)
    assert request["actor"] == change["actor"] == f"key:{api.key_id}"
    assert json.loads(redis.client().lindex("celery", 0))["headers"]["request_id"] == "mine-1"


@pytest.mark.parametrize("offered", ["", "two words", "x" * 129])
def test_a_missing_or_malformed_request_id_is_replaced(web, offered):
    ids = {web.get("nothing", headers={"X-Request-Id": offered}).headers["X-Request-Id"] for _ in range(2)}
    assert [len(each) for each in ids] == [32, 32]


def test_a_task_that_fails_is_logged_with_its_ids():
    with captured_logs() as lines:
        controllers.reconcile.push_request(request_id="mine-2", called_directly=False)
        try:
            controllers.reconcile("no such kind", owner := "env-" + "a" * 20)
        finally:
            controllers.reconcile.pop_request()
    assert [(line["request_id"], line["object_id"]) for line in lines] == [("mine-2", owner)]
    assert "KeyError" in lines[0]["traceback"]


def test_a_change_that_is_rolled_back_is_not_logged(organization):
    with captured_logs() as lines, suppress(ZeroDivisionError), transaction.atomic():
        assert Project.objects.get().transition_to(Project.disable, reason="Testing", actor="test")
        raise ZeroDivisionError
    assert not lines


def test_no_secret_is_logged_wherever_it_turns_up(web):
    link = passwords._make_link(User.objects.create_user("someone"))
    with captured_logs() as lines:
        web.get(link.replace(":8080", ""))
        web.get("me", params={"anything": "in-a-query"})
        web.get(f"keys/{web.key}")
        web.environment(secret_env={"PASSWORD": "in-a-body"})
        try:
            raise OSError(f"redis://:in-a-url@host, /.kimo/login?token=in-a-link, {web.key}")
        except OSError:
            logging.getLogger("library").exception("At %s", link, extra={"request": "in-an-extra"})
    secrets = [web.key, link.split("/")[-2], "in-a"]
    assert [secret for secret in secrets if secret in json.dumps(lines)] == []
    assert (lines[0]["path"], "OSError: redis://***@host" in lines[-1]["traceback"]) == (
        "/admin/password/***",
        True,
    )


def test_the_text_format_puts_all_fields_on_one_line():
    fields = logs.fields(reason="Two\nlines", status=200, actor=None)
    record = logging.makeLogRecord({"name": "kimo", "levelname": "INFO", "msg": "Hello", **fields})
    with logs.context(request_id="mine-3"):
        assert (
            logs.TextFormatter()
            .format(record)
            .endswith(r'Hello request_id=mine-3 reason="Two\nlines" status=200')
        )
