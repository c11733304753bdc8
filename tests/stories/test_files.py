"""End-to-end tests of the files API of a session."""

import hashlib
import os
from urllib.parse import quote

import pytest

from tests.support.api import expect, status_and_code
from tests.support.waiting import eventually

NAMES = [
    "a b",
    "ünï/çode",
    "100%",
    "%2e%2e",
    "q?x=1#y",
    "-rf",
    "$(id);'\"",
    "new\nline\n",
    "x:pause",
    "files/runs",
]
NAMES += ["back\\slash", "...", " ", "n" * 255]


@pytest.fixture
def session(stack):
    return stack.session()


def test_any_bytes_round_trip_under_any_file_name(stack, session):
    api = stack.api
    for name in NAMES:
        content = name.encode() + bytes(range(256))
        assert expect(api.put(session.file(name), content=content), 200)["size"] == len(content)
        assert api.get(session.file(name)).content == content
        assert session.output(["sh", "-c", 'wc -c <"./$0"', name]) == f"{len(content)}\n"
    expect(api.put(f"{session.path}/files/not%FFutf8", content=b""), 200)
    answer = api.get(f"{session.path}/files/not%FFutf8")
    assert (answer.content, answer.headers["Content-Type"]) == (b"", "application/octet-stream")

    entries, address = [], f"{session.path}/files?limit=4"
    while address:
        page = expect(api.get(address), 200)
        entries, address = entries + page["results"], page["next"]
    names = sorted({quote(name.partition("/")[0]) for name in NAMES} | {"not%FFutf8"})
    assert sorted(entry["href"] for entry in entries) == names
    assert [(each["name"], each["type"], each["mode"]) for each in api.all(session.file("ünï/"))] == [
        ("çode", "file", "0644")
    ]
    for entry in entries:
        assert expect(api.delete(f"{session.path}/files/{entry['href']}"), 200)["type"] == entry["type"]
    session.output("mkdir -p cache/shut; touch cache/shut/file; chmod -R a-w cache")
    expect(api.delete(session.file("cache")), 200)
    assert session.output("ls -A") == ""


def test_invalid_file_requests_name_their_cause(stack, session):
    api = stack.api
    session.output("mkdir folder; mkfifo pipe; echo old >file; chmod 750 file; ln -s loop loop")
    assert expect(api.put(session.file("file"), content="new"), 200)["mode"] == "0750"
    for answer, status, words in [
        (api.get(session.file("missing")), 404, "No such file"),
        (api.delete(session.file("missing")), 404, "No such file"),
        (api.get(session.file("pipe")), 400, "neither a file nor a folder"),
        (api.get(session.file("loop")), 400, "symbolic links"),
        (api.put(session.file("folder")), 400, "is a folder"),
        (api.put(session.file("new/")), 400, "names a folder"),
        (api.put(session.file("file/below")), 400, "Not a directory"),
        (api.put(session.file("n" * 256)), 400, "255 bytes"),
        (api.put(session.file("nul\0")), 400, "NUL"),
        (api.put(session.file("file"), params={"mode": "rw"}), 400, "octal"),
        (api.delete(session.file("")), 400, "itself"),
        (api.get(session.file("file"), params={"at": "volume"}), 400, "no volume"),
    ]:
        assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True), answer.text
    session.do("pause")
    assert status_and_code(api.get(session.file("file"))) == (409, "invalid_state_transition")


def test_no_path_or_symlink_escapes_the_workspace(stack, session):
    api, secret = stack.api, stack.home.path / "secret-key"
    session.output(
        f"echo in >in; ln -s in near; ln -s {secret} far; ln -s / root; ln -s .. up; ln -s /tmp/x new"
    )
    assert api.get(session.file("near")).text == "in\n"
    for path in [
        "far",
        "root/etc/passwd",
        "up/tmp",
        "new",
        "%2e%2e/x",
        "a/%2E%2E/%2E%2E/x",
        "%2Fetc%2Fpasswd",
    ]:
        for method in ("GET", "PUT"):
            assert status_and_code(api.request(method, f"{session.path}/files/{path}")) == (
                400,
                "invalid_request",
            ), path
    session.output("echo kept >/tmp/x")
    assert status_and_code(api.delete(session.file("root/tmp/x"))) == (400, "invalid_request")
    assert [expect(api.delete(session.file(name)), 200)["type"] for name in ("root", "new")] == ["link"] * 2
    assert session.output("cat /tmp/x") == "kept\n"

    other = api.with_new_key(organization=api.create("organizations", name="Other")["id"])
    run = session.run("true")
    for path in [
        session.file("in"),
        f"{session.path}/runs",
        f"{session.path}/terminals",
        f"runs/{run['id']}/stdout",
    ]:
        assert status_and_code(other.get(path)) == (404, "not_found")


def test_a_broken_upload_leaves_the_old_file(stack, session):
    api = stack.api
    api.put(session.file("file"), content="old")

    def begin(framing, body):
        connection = stack.connect()
        head = (
            f"PUT /api/v1/{session.file('file')} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api.key}\r\n"
        )
        connection.sendall(f"{head}{framing}\r\n\r\n".encode() + body)
        return connection

    for framing, body in [("Content-Length: 999", b"new"), ("Transfer-Encoding: chunked", b"3\r\nnew\r\n")]:
        with begin(framing, body):
            eventually(lambda: session.output("ls -A | wc -l") == "2\n")
            assert [entry["name"] for entry in api.all(session.file(""))] == ["file"]
        eventually(lambda: session.output("ls -A; cat file") == "file\nold")
    with begin(f"Content-Length: {257 * 2**20}", b"") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert api.get(session.file("file")).text == "old"


def test_a_large_file_is_streamed_both_ways(stack, session):
    piece, sent, received = os.urandom(2**20), hashlib.sha256(), hashlib.sha256()
    stack.api.put(session.file("warm-up"), content=piece), stack.api.get(session.file("warm-up"))
    processes = [stack.process(name) for name in ("web", "gateway")]
    before, peaks = [each.memory_info().rss for each in processes], []

    def measure():
        peaks.extend(each.memory_info().rss - start for each, start in zip(processes, before, strict=True))

    def pieces():
        for _ in range(100):
            sent.update(piece), measure()
            yield piece

    assert expect(stack.api.put(session.file("large"), content=pieces()), 200)["size"] == 100 * 2**20
    with stack.api.stream("GET", session.file("large")) as answer:
        for chunk in answer.iter_raw(2**20):
            received.update(chunk), measure()
    assert received.digest() == sent.digest()
    assert max(peaks) < 40 * 2**20
