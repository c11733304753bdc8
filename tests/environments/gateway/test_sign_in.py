"""Signing in at a private address, and what the gateway tells the app about the visitor."""

import re
from urllib.parse import urlsplit

import pytest

from environments.gateway import cache
from environments.kinds.workspaces.models import Environment
from tests.environments.gateway.conftest import request, status
from tests.support.console import logged_in_client
from tests.support.people import add_person, console_of
from tests.support.waiting import eventually

HTML = "Accept: text/html"


@pytest.fixture
def ann(api, environment):
    person = add_person(api, "ann", "user")
    environment.patch(public=False, owner=person.email)
    return person


def target_of(url):
    parts = urlsplit(url)
    return f"{parts.path}?{parts.query}".removesuffix("?")


def location(answer):
    return re.search(rb"Location: (\S+)", answer)[1].decode()


@pytest.fixture
def sign_in(send):
    def follow(console, path="/"):
        """Follow a browser's redirects, and return the login link, the cookie and the last path."""
        link = target_of(console.get(target_of(location(send(request(f"GET {path}", HTML))))).url)
        answer = send(request(f"GET {link}", HTML))
        return (
            link,
            "Cookie: " + re.search(rb"Set-Cookie: ([^;]+)", answer)[1].decode(),
            target_of(location(answer)),
        )

    return follow


def test_a_browser_comes_back_to_its_page_and_a_used_link_still_leads_there(ann, sign_in, send):
    link, cookie, path = sign_in(console_of(ann), "/docs/page.html?tab=2&q=a%20b")
    assert (path, status(send(request(f"GET {path}", cookie)))) == ("/docs/page.html?tab=2&q=a%20b", 200)
    again = send(request(f"GET {link}", HTML, cookie))
    assert (location(again), b"Set-Cookie" in again) == (path, False)
    assert status(send(request(f"GET {link}"))) == 401


def test_someone_without_access_gets_no_link(ann, api, client):
    page = "/enter?host=app.localhost&path=/"
    assert client.get(page).url.startswith("/admin/login/")
    assert console_of(add_person(api, "bob")).get(page).status_code == 404
    for query in ("host=elsewhere.example", "host=app.localhost&path=@elsewhere.example", "host=%00", ""):
        assert console_of(ann).get(f"/enter?{query}").status_code in (400, 404)


def test_no_visitor_can_forge_the_user_header(ann, sign_in, send, upstream, environment):
    forged = ("Kimo-User: root", "kimo_user: root", "Connection: Kimo-User")
    send(request("GET /", sign_in(console_of(ann))[1], *forged))
    assert re.findall(rb"(?i)kimo.user: (\S+)", upstream.received) == [b"ann@example.com"]

    send(request("GET /", f"Kimo-Token: {ann.key}"))  # An owner has made this key, and could be using it.
    assert f"Kimo-User: key:{ann.key_id}".encode() in upstream.received

    environment.patch(owner=None, public=True)
    eventually(lambda: status(send(request())) == 200)
    upstream.received = b""
    send(request("GET /", *forged))
    assert b"root" not in upstream.received


@pytest.mark.parametrize("ending", ["logout", "password", "removal", "deactivation", "unsharing"])
def test_a_login_and_its_open_stream_end_with_the_persons_access(
    ann, api, environment, sign_in, send, gateway, upstream, ending
):
    bob = add_person(api, "bob", "user")
    environment.patch(shared_with=[bob.email])
    cookie = sign_in(console := console_of(bob))[1]
    upstream.answer = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"
    endings = {
        "logout": lambda: console.post("/admin/logout/"),
        "password": lambda: (console.user.set_password("another"), console.user.save()),
        "removal": lambda: api.delete(f"members/{bob.member}"),
        "deactivation": lambda: type(console.user).objects.filter(pk=console.user.pk).update(is_active=False),
        "unsharing": lambda: environment.patch(shared_with=[]),
    }
    with gateway() as connection, connection.makefile("rb") as answer:
        connection.sendall(request("GET /", cookie))
        assert status(answer.readline()) == 200
        endings[ending]()
        assert answer.read().endswith(b"half")
    assert status(send(request("GET /", cookie))) in (401, 404)
    assert cache.REFRESH_INTERVAL_S <= 1, "This bounds the delay when nothing announces the change"


def test_another_workloads_page_cannot_frame_it(ann, sign_in, send):
    frame = (sign_in(console_of(ann))[1], "Sec-Fetch-Site: same-site", "Sec-Fetch-Mode: navigate")
    referers = {
        "http://other.localhost/": 403,
        "": 403,
        "http://api--app.localhost/": 200,
        "http://localhost/": 200,
    }
    assert {
        referer: status(send(request("GET /", *frame, "Sec-Fetch-Dest: iframe", f"Referer: {referer}")))
        for referer in referers
    } == referers
    assert status(send(request("GET /", *frame, "Sec-Fetch-Dest: document"))) == 200


def test_staff_entry_through_the_gateway_is_recorded(ann, staff, send, sign_in):
    assert status(send(request("GET /", f"Kimo-Token: {staff.key}"))) == 200
    assert (
        status(send(request("GET /", sign_in(logged_in_client(is_staff=True, is_superuser=True))[1]))) == 200
    )
    assert len(ann.all("environments")) == 1
    assert len(staff.all("events", type="environment.staff_entered")) == 2
    assert logged_in_client(is_staff=True).get("/enter?host=app.localhost").status_code == 404


def test_a_public_waiting_page_shows_logs_only_to_those_who_may_read_them(
    environment, send, api, other_org_api
):
    Environment.objects.update(state="failed", pod_ip="", last_logs="the last words")
    pages = [send(request("GET /", HTML, f"Kimo-Token: {key}")) for key in (api.key, other_org_api.key, "")]
    assert [b"the last words" in page for page in pages] == [True, False, False]
