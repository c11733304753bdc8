"""Private addresses in a browser, secrets in logs, and open requests, on a running Kimo."""

import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kimo.core.api.admission import MAX_WAITS
from kimo.core.db.ids import random_label
from tests.support.api import APP
from tests.support.needs import needs_containers, only_local
from tests.support.people import add_person
from tests.support.waiting import eventually
from tests.support.waits import send_at_once

# It serves a page on one port and, with CORS for any origin, the visitor's name on another.
TWO_PORTS = """
import os, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class App(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Access-Control-Allow-Origin", self.headers.get("Origin", "*"))
        self.send_header("Access-Control-Allow-Credentials", "true")
        self.end_headers()
        self.wfile.write(self.headers.get("Kimo-User", "nobody").encode())

    do_PUT = do_GET

for name in ("PORT_API", "PORT_WEB"):
    server = ThreadingHTTPServer((os.environ["HOST"], int(os.environ[name])), App)
    threading.Thread(target=server.serve_forever).start()
"""
FETCH = """url => fetch(url, {method: "PUT", credentials: "include", headers: {"X-Own": "1"}})
    .then(answer => answer.text(), () => "refused")"""


def test_one_sign_in_covers_all_ports_and_only_its_own_page_may_call_them(stack, page):
    ports = [{"name": "web", "port": 8000}, {"name": "api", "port": 8001}]
    private = stack.environment({"files": {"app.py": TWO_PORTS}, "ports": ports}, public=False).becomes(
        "active"
    )
    other, api_url = stack.environment().becomes("active"), private["urls"]["api"]
    username, password = stack.summary["Login"].split(" / ")

    page.goto(asked := f"{private.url}/docs/page.html?tab=2#part")
    page.get_by_label("Username").fill(username)
    page.locator("input[type=password]").fill(password)
    page.get_by_role("button", name="Log in").click()
    page.wait_for_url(asked)
    assert (page.inner_text("body"), page.evaluate(FETCH, api_url)) == (username, username)

    page.goto(other.url)
    assert page.evaluate(FETCH, api_url) == page.evaluate(FETCH, private.url) == "refused"

    page.goto(stack.summary["Console"])
    with page.expect_navigation():
        page.evaluate("document.querySelector('form[action$=\"logout/\"]').submit()")
    eventually(lambda: page.goto(private.url) and "/admin/login/" in page.url)


def test_a_secret_that_a_crashing_app_printed_stays_hidden_after_it_is_changed(stack):
    definition = {"command": 'echo "the token is $TOKEN"; exit 1'}
    environment = stack.environment(definition, secret_env={"TOKEN": "the-old-value"})
    eventually(lambda: "the token is" in environment["last_logs"], 60)
    environment.patch(secret_env={"TOKEN": "the-new-value"})

    html = {"Accept": "text/html"}
    anonymous, own = (
        stack.request(environment, headers=html | key).text for key in ({}, {"Kimo-Token": stack.api.key})
    )
    logs = eventually(
        lambda: (text := stack.api.get(f"{environment.path}/logs").text) and "the token is" in text and text
    )
    assert ("the token is" in anonymous, "the token is [secret]" in own) == (False, True)
    assert "-value" not in anonymous + own + logs + json.dumps(stack.api.read(environment.path))


@only_local
@needs_containers
def test_the_consoles_cookies_do_not_reach_a_tcp_port(stack):
    instance = stack.api.instance({**APP, "ports": [{"name": "raw", "port": 8000, "protocol": "tcp"}]})
    port = int(instance.becomes("Running").url.rpartition(":")[2])
    head = f"GET / HTTP/1.1\r\nHost: localhost:{port}\r\nCookie: kimo_session=abc; own=1\r\nConnection: close"
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert b'"kimo_session=xxx; own=1"' in connection.makefile("rb").read()


@only_local
def test_a_stream_and_a_wait_end_when_their_member_loses_the_project(stack):
    person = add_person(stack.api, random_label(6))
    run = stack.session().start("echo begun; sleep 300")
    with ThreadPoolExecutor(1) as thread, person.stream("GET", f"{run.path}/stdout?follow=true") as stream:
        wait, chunks = thread.submit(person.get, f"{run.path}?wait=60"), stream.iter_bytes()
        assert next(chunks) == b"begun\n"
        stack.api.patch(f"members/{person.member}", json={"projects": []})
        with pytest.raises(httpx.RemoteProtocolError):
            next(chunks)
        assert wait.result().status_code in (401, 404)
    assert run["state"] == "running"


@only_local
def test_waits_past_the_limit_are_refused_and_the_others_end_with_their_object(stack):
    tenant = stack.api.with_new_key(
        organization=stack.api.create("organizations", name=random_label(6))["id"]
    )
    session = tenant.session().becomes("running")
    run = session.start("sleep 300")
    path, extras = f"{run.path}?wait=60", []

    def add_a_wait():
        """Open one more wait, and return the first of these that has been answered."""
        extras.append(threads.submit(tenant.get, path))
        return next((each.result() for each in extras if each.done()), None)

    with ThreadPoolExecutor(100) as threads:
        burst = threads.submit(send_at_once, stack.port, tenant.key, [path] * MAX_WAITS)
        refused = eventually(add_a_wait)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert stack.session().output("echo served") == "served\n"
        session.delete()
    statuses = burst.result() + Counter(each.result().status_code for each in extras)
    assert (statuses.keys(), statuses[200]) == ({200, 429}, MAX_WAITS)
