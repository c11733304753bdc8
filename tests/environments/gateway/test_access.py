import re
from datetime import timedelta

import pytest
from django.db.backends.utils import CursorWrapper
from django.utils import timezone

from environments.gateway import cache
from environments.kinds.workspaces import timers
from environments.kinds.workspaces.models import Environment
from environments.workloads.models import LoginLink
from kimo.core import redis
from projects.models import ApiKey
from tests.environments.gateway.conftest import request, status
from tests.support.waiting import eventually


@pytest.fixture
def private(environment):
    environment.patch(public=False)
    return environment


def login_request_line(environment):
    return "GET " + environment.do("login")["url"].removeprefix(environment.url)


def login_cookie(send, environment):
    return (
        "Cookie: "
        + re.search(rb"Set-Cookie: ([^;]+)", send(request(login_request_line(environment))))[1].decode()
    )


def test_a_private_environment_takes_only_its_owners_keys(private, send, api, staff, other_org_api):
    api.create("projects", name="other")
    keys = {
        api.key: 200,
        staff.key: 200,
        other_org_api.key: 404,
        api.with_new_key(project="other").key: 404,
        "no": 401,
    }
    assert {key: status(send(request("GET /", f"Kimo-Token: {key}"))) for key in keys} == keys
    assert status(send(request())) == 401


def test_an_unauthorized_request_wakes_nothing_and_extends_no_timer(private, send):
    private.do("suspend")
    redis.client().delete(timers.PREFIXES["app"] + private.id)
    assert status(send(request())) == 401
    assert private["status"] == "suspended"
    assert not redis.client().exists(timers.PREFIXES["app"] + private.id)


def test_kimos_credentials_never_reach_a_workload(private, send, api, staff, upstream):
    login = login_cookie(send, private)
    headers = [
        f"Kimo-Token: {api.key}",
        f"Authorization: bearer {staff.key}",
        f"{login}; a=1",
        "Cookie: kimo_session=s",
    ]
    assert status(send(request("GET /", *headers, "X-Forwarded-Host: forged"))) == 200
    received = upstream.received.replace(f"Kimo-User: key:{api.key_id}\r\n".encode(), b"", 1)
    assert not re.search(rb"kimo|forged", received, re.IGNORECASE)
    send(request("GET /", login, "Authorization: Bearer its-own"))
    assert b"Cookie: a=1\r\n" in upstream.received
    assert b"Authorization: Bearer its-own" in upstream.received


def test_a_workload_cannot_set_kimos_cookies(send, upstream):
    upstream.answer = (
        b"HTTP/1.1 204 OK\r\nSet-Cookie: kimo_session=x; Domain=localhost\r\nSet-Cookie: a=1\r\n\r\n"
    )
    assert re.findall(rb"Set-Cookie: (.*)\r", send(request())) == [b"a=1"]


def test_a_login_link_works_once_for_a_while_and_for_its_own_host(private, send, api):
    line = login_request_line(private)
    first = send(request(line))
    assert (status(first), b"HttpOnly" in first, status(send(request(line)))) == (303, True, 401)
    assert status(send(request(login_request_line(api.environment())))) == 401
    line = login_request_line(private)
    LoginLink.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    assert status(send(request(line))) == 401


def test_a_cookie_opens_one_environment_to_its_own_pages(private, send, api):
    api.environment(host="other")
    login = login_cookie(send, private)
    assert status(send(request("POST /", login, "Origin: http://app.localhost"))) == 200
    assert status(send(request("POST /", login, "Origin: http://other.localhost"))) == 403
    assert status(send(request("GET /", login).replace(b"app.", b"other."))) == 401
    assert status(send(request("GET /", login[:-1]))) == 401


def test_revoking_a_key_ends_its_logins(private, send, api, staff):
    login = login_cookie(send, private)
    assert status(send(request("GET /", login))) == 200
    staff.delete(f"keys/{api.key_id}")
    eventually(lambda: status(send(request("GET /", login))) == 401)


def test_a_change_notification_invalidates_the_cache(environment, send, monkeypatch):
    monkeypatch.setattr(cache, "REFRESH_INTERVAL_S", 3600)
    eventually(lambda: redis.client().pubsub_numsub("kimo:changes")[0][1])
    for public, expected in [(False, 401), (True, 200)] * 3:
        environment.patch(public=public)
        eventually(lambda expected=expected: status(send(request())) == expected)


def test_the_periodic_refresh_finds_a_change_without_a_notification(private, send, api):
    authorized = request("GET /", f"Kimo-Token: {api.key}")
    assert status(send(authorized)) == 200
    ApiKey.objects.update(revoked_at=timezone.now())
    eventually(lambda: status(send(authorized)) == 401)
    Environment.objects.update(state="deleted")
    eventually(lambda: status(send(authorized)) == 404)


def test_a_cached_request_makes_no_database_query(private, send, api, monkeypatch):
    authorized, queries, execute = request("GET /", f"Kimo-Token: {api.key}"), [], CursorWrapper.execute
    send(authorized)
    monkeypatch.setattr(cache, "REFRESH_INTERVAL_S", 3600)
    monkeypatch.setattr(CursorWrapper, "execute", lambda *args: queries.append(args[1]) or execute(*args))
    assert {status(send(authorized)) for _ in range(100)} == {200}
    assert len(queries) <= 3  # One periodic refresh may still run.


def test_a_quiet_path_neither_extends_the_timer_nor_wakes_the_environment(environment, send):
    key = timers.PREFIXES["app"] + environment.id
    redis.client().expire(key, 100)
    assert status(send(request("GET /health?x=1"))) == 200
    environment.do("suspend")
    eventually(lambda: status(send(request("GET /health"))) == 503)
    assert (environment["status"], redis.client().ttl(key) <= 100) == ("suspended", True)


def test_a_failed_environment_is_retried_by_the_retry_button_and_not_by_traffic(environment, send, api):
    Environment.objects.update(state="failed", pod_ip="", reason="<script>", last_logs="<img>")
    assert b"environment_failed" in send(request())
    assert b"&lt;img&gt;" not in send(request("GET /a?b=1", "Accept: text/html"))
    page = send(request("GET /a?b=1", "Accept: text/html", f"Kimo-Token: {api.key}"))
    assert (b"&lt;script&gt;" in page, b"&lt;img&gt;" in page, environment["status"]) == (
        True,
        True,
        "failed",
    )
    action = re.search(rb'action="([^"]+)"', page)[1].decode()
    assert b"Location: /a?b=1\r\n" in send(request(f"POST {action}"))
    assert environment["status"] == "starting"
    assert b"Location: /\r\n" in send(request("POST /.kimo/retry?next=//elsewhere.example"))


def test_an_unknown_host_or_port_returns_404(send):
    assert status(send(request().replace(b"app.", b"none."))) == 404
    assert status(send(request().replace(b"app.", b"none--app."))) == 404
    assert status(send(request().replace(b"app.", b"web--app."))) == 200
