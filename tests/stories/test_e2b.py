"""End-to-end tests with the unmodified E2B SDK from PyPI."""

import asyncio
import gzip
import hashlib
import io
import json
import os
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import e2b
import pytest
from e2b import AsyncSandbox, FileType, PtySize, Sandbox, SandboxQuery, SandboxState

from tests.support.api import COUNT_SLEEP_PROCESSES
from tests.support.e2b import request_port, seconds_left, session_of
from tests.support.needs import needs_containers, needs_egress, only_local
from tests.support.waiting import eventually, free_port


@pytest.fixture
def api(agent_api):
    return agent_api


@pytest.fixture
def sandbox(api):
    return Sandbox.create(envs={"GREETING": "hello", "PORT": "3000"}, metadata={"user": "a&b=c ü%20"})


@needs_containers
@pytest.mark.quick
def test_commands_and_terminals(sandbox):
    run = sandbox.commands.run
    assert (
        run("echo $GREETING $MORE; pwd; echo ~", envs={"MORE": "ü"}).stdout
        == "hello ü\n/home/user\n/home/user\n"
    )
    assert run("pwd; cat", cwd="/tmp").stdout == "/tmp\n"
    with pytest.raises(e2b.CommandExitException) as failure:
        run("echo out; echo err >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "out\n", "err\n")
    with pytest.raises(e2b.InvalidArgumentException, match="nowhere: No such file"):
        run("true", cwd="/nowhere")

    # The command can end only if its first line is delivered while it runs.
    answer = lambda line: sandbox.files.write("heard", line)  # noqa: E731
    assert (
        run("echo first; until [ -e heard ]; do sleep 0.05; done; cat heard", on_stdout=answer).stdout
        == "first\nfirst\n"
    )
    assert run("exec > >(sleep 0.1; cat); echo late").stdout == "late\n"
    assert run("seq 3000000").stdout == "".join(f"{n}\n" for n in range(1, 3_000_001))

    cat = run("cat; echo done", background=True, stdin=True, envs={"A": "b"})
    [listed] = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (cat.pid, "cat; echo done", {"A": "b"})
    cat.disconnect()
    again = sandbox.commands.connect(cat.pid)
    again.send_stdin("one ")
    sandbox.commands.stream_input(cat.pid, ["two ", b"three "])
    again.close_stdin()
    assert again.wait().stdout == "one two three done\n"

    non_reader = run("sleep 100", background=True, stdin=True)
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(non_reader.send_stdin, bytes(2**20))
        non_reader.close_stdin(), non_reader.kill()
        assert isinstance(sending.exception(), e2b.SandboxException)

    sleeper = run("sleep 100 & sleep 100", background=True)
    with pytest.raises(e2b.SandboxException, match="input is closed"):
        sleeper.send_stdin("x")
    assert (sleeper.kill(), sleeper.kill(), sandbox.commands.list()) == (True, False, [])
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(sleeper.pid)
    with pytest.raises(e2b.TimeoutException):
        run("sleep 100 & sleep 100", timeout=0.5)
    eventually(lambda: run(COUNT_SLEEP_PROCESSES).stdout == "0\n")

    terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"echo $(stty size) $GREETING; exit\n")
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"30 100 hello\r\n" in b"".join(screen)
    assert sandbox.pty.kill(sandbox.pty.create(PtySize(rows=24, cols=80)).pid)


def test_files_are_written_read_listed_moved_and_watched(sandbox):
    files, run, large = sandbox.files, sandbox.commands.run, os.urandom(5 * 2**20)
    written = files.write("a b/ü.txt", "text\r\n", metadata={"Kind": "note"})
    assert (written.name, written.path, written.type) == ("ü.txt", "/home/user/a b/ü.txt", FileType.FILE)
    assert run("cat '/workspace/a b/ü.txt'").stdout == files.read("~/a b/ü.txt") == "text\r\n"
    info = files.get_info("/home/user/a b/ü.txt")
    assert (info.size, info.mode, info.permissions, info.metadata) == (
        6,
        0o644,
        "-rw-r--r--",
        {"kind": "note"},
    )
    assert abs(info.modified_time - datetime.now(UTC)) < timedelta(minutes=5)

    several = {"/tmp/deep/er/large": large, 'tree/"quoted\\"': b"--\r\n", "tree/in/empty": b""}
    files.write_files([{"path": path, "data": data} for path, data in several.items()])
    assert {path: files.read(path, format="bytes") for path in several} == several
    files.write("streamed", io.BytesIO(large)), files.write("zipped", large + bytes(2**22), gzip=True)
    assert run("sha1sum <streamed").stdout.split()[0] == hashlib.sha1(large).hexdigest()
    assert b"".join(files.read("zipped", format="stream")) == large + bytes(2**22)
    run("ln streamed twin")
    files.write("streamed", "in place"), files.rename("/tmp/deep/er/large", "large")
    assert (files.read("twin"), files.get_info("large").size, files.exists("twin/x")) == (
        "in place",
        len(large),
        False,
    )
    assert "MemTotal" in files.read("/proc/meminfo")

    assert (files.make_dir("tree/new/er"), files.make_dir("tree/new")) == (True, False)
    run("ln -s in tree/link")
    assert files.rename('tree/"quoted\\"', "tree/made/moved").path == "/home/user/tree/made/moved"
    assert [(each.name, each.type) for each in files.list("tree")] == [
        *[("in", FileType.DIR), ("link", FileType.SYMLINK), ("made", FileType.DIR), ("new", FileType.DIR)]
    ]
    assert [each.name for each in files.list("tree", depth=2)] == [
        "in",
        "empty",
        "link",
        "made",
        "moved",
        "new",
        "er",
    ]
    assert files.get_info("tree/link").symlink_target == "/home/user/tree/in"
    run("ln -s tree/in short")
    assert files.get_info("short/../made").path == "/home/user/tree/made"
    files.remove("tree/link"), files.remove("tree/made"), files.remove("never-there")
    assert [files.exists(path) for path in ("tree/in/empty", "tree/made", "tree/link")] == [
        True,
        False,
        False,
    ]

    for missing in (
        files.read,
        files.list,
        files.get_info,
        files.watch_dir,
        lambda path: files.rename(path, "x"),
    ):
        with pytest.raises(e2b.FileNotFoundException, match="gone"):
            missing("gone")
    for wrong in (files.read, files.remove, lambda path: files.write(path, "x")):
        with pytest.raises(e2b.InvalidArgumentException, match=r"folder|workspace itself"):
            wrong("/home/user")

    watch, seen = files.watch_dir("tree", recursive=True, include_entry=True), {}
    files.write("tree/in/up", "loaded")
    run("cd tree; mkdir -p x/y; echo >x/y/z; chmod 600 in/up; mv in/empty new; rm -r new/er")
    expected_events = {
        "write in/up",
        "create x/y/z",
        "chmod in/up",
        "rename in/empty",
        "create new/empty",
        "remove new/er",
    }

    def has_seen_all():
        seen.update({f"{each.type.value} {each.name}": each.entry for each in watch.get_new_events()})
        return expected_events <= seen.keys()

    eventually(has_seen_all)
    assert (seen["write in/up"].size, [name for name in seen if "kimo" in name]) == (6, [])
    watch.stop()


def test_a_sandbox_is_extended_paused_resumed_snapshotted_forked_and_killed(stack, api, sandbox):
    session, port, info = session_of(api, sandbox), free_port(), sandbox.get_info()
    assert (info.template_id, info.state, info.metadata) == (
        "base",
        SandboxState.RUNNING,
        {"user": "a&b=c ü%20"},
    )
    assert "hello" not in str(api.read(session.path))
    assert 200 < seconds_left(sandbox) <= 300
    sandbox.set_timeout(1000), Sandbox.connect(sandbox.sandbox_id, timeout=20)
    assert 900 < seconds_left(sandbox) <= 1000

    sandbox.files.write("index.html", "kept")
    server = sandbox.commands.run(f"python3 -m http.server {port} -b 127.0.0.1", background=True, timeout=0)
    eventually(lambda: request_port(stack, sandbox, port).text == "kept")
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert request_port(stack, sandbox, port).status_code == 503
    for refused in (
        server.wait,
        lambda: sandbox.commands.run("true"),
        lambda: sandbox.files.read("index.html"),
    ):
        with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
            refused()
    [paused] = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()
    assert (paused.sandbox_id, paused.paused_expires_at) == (session.id, None)

    sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=200)
    assert (request_port(stack, sandbox, port).text, sandbox.is_running()) == ("kept", True)
    assert [each.pid for each in sandbox.commands.list()] == [server.pid]
    assert 100 < seconds_left(sandbox) <= 200

    snapshot = sandbox.create_snapshot("saved")
    assert sandbox.list_snapshots().next_items() == [snapshot]
    fork = Sandbox.create(
        snapshot.snapshot_id, metadata={"user": "other"}, network={"allow_public_traffic": False}
    )
    assert fork.files.read("index.html") == "kept"
    assert request_port(stack, fork, port).status_code == 403
    fork.commands.run(f"python3 -m http.server {(other_port := free_port())}", background=True)
    eventually(lambda: request_port(stack, fork, other_port, headers={"Kimo-Token": api.key}).text == "kept")
    narrow = api.with_new_key(project="default", only="instances").key
    assert request_port(stack, fork, other_port, headers={"Kimo-Token": narrow}).status_code == 403
    pages = Sandbox.list(limit=1)
    assert [each.sandbox_id for _ in "12" for each in pages.next_items()] == [
        fork.sandbox_id,
        sandbox.sandbox_id,
    ]
    assert not pages.has_next
    assert [each.sandbox_id for each in Sandbox.list(SandboxQuery(metadata=info.metadata)).next_items()] == [
        session.id
    ]
    assert (Sandbox.delete_snapshot("saved"), Sandbox.delete_snapshot(snapshot.snapshot_id)) == (True, False)

    latest = eventually(sandbox.get_metrics)[-1]
    assert (0 < latest.mem_used < latest.mem_total, latest.mem_total) == (True, info.memory_mb * 2**20)
    assert sandbox.get_metrics(end=info.started_at - timedelta(minutes=1)) == []

    fork.set_timeout(1)
    waiting = sandbox.commands.run("sleep 100", background=True)
    assert (sandbox.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)
    with pytest.raises(e2b.SandboxNotRunningException):
        waiting.wait()
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    session_of(api, fork).becomes("expired"), session.becomes("stopped")
    assert session.states()[2:] == [
        "running",
        "paused",
        "running",
        "snapshotting",
        "running",
        "stopping",
        "stopped",
    ]
    eventually(lambda: "tier1.session_s" in {each["meter"] for each in api.all("usage", subject=session.id)})


def test_the_async_client(api):
    async def scenario():
        async with await AsyncSandbox.create() as sandbox:
            events, lines, screen = asyncio.Queue(), [], []
            watch = await sandbox.files.watch_dir("/home/user", events.put_nowait)
            await sandbox.files.write("note", "text")
            assert (await asyncio.wait_for(events.get(), 30)).name == "note"
            await watch.stop()

            cat = await sandbox.commands.run(
                "cat note -", background=True, stdin=True, on_stdout=lines.append
            )
            await cat.send_stdin(" typed")
            await cat.close_stdin()
            assert (await cat.wait()).stdout == "".join(lines) == "text typed"
            results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(10)))
            assert [int(each.stdout) for each in results] == list(range(10))

            assert await sandbox.pause()
            await sandbox.connect()
            terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), screen.append)
            await sandbox.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
            await terminal.wait()
            assert b"42\r\n" in b"".join(screen)
        assert await AsyncSandbox.list().next_items() == []

    with ThreadPoolExecutor(1) as thread:  # Playwright may have left an event loop on the main thread.
        thread.submit(asyncio.run, scenario()).result()


@only_local
def test_unsupported_and_unauthorized_calls_raise_with_the_cause(stack, api, sandbox):
    for call, words in [
        (lambda: sandbox.create_snapshot(mode="full"), "snapshot of memory"),
        (lambda: sandbox.files.read("x", user="u" * 300), "256 characters"),
        (lambda: Sandbox.create(memory_mb=2**20), "No tier is that large"),
        (lambda: Sandbox.create(api.template()["name"], envs={"PORT": "1"}), "PORT is set by Kimo"),
        (lambda: Sandbox.create("nothing"), "'nothing' is not a template"),
        (lambda: Sandbox.create(api.template(command="exit 3")["name"]), "guest_panic"),
    ]:
        with pytest.raises(e2b.SandboxException, match=words):
            call()
    with pytest.raises(e2b.SecretException, match="Pass them as `envs`"):
        e2b.Secret.list().next_items()
    assert len({Sandbox.create(idempotency_key="twice").sandbox_id for _ in "12"}) == 1
    assert stack.http.post(f"{stack.origin}/e2b/sandbox/unknown").status_code == 501
    api.patch("projects/" + api.all("projects")[0]["id"], json={"max_sessions": 1})
    with pytest.raises(e2b.RateLimitException, match="max_sessions"):
        Sandbox.create()

    with socket.create_server(("127.0.0.1", 0)) as host_listener:
        assert request_port(stack, sandbox, host_listener.getsockname()[1]).status_code == 502
        host_listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            host_listener.accept()

    assert Sandbox.list(api_key=stack.api.key).next_items() == []
    waiting = sandbox.commands.run("sleep 100", background=True)
    stack.api.delete(f"keys/{api.key_id}")
    for refused in (waiting.wait, lambda: sandbox.files.read("x"), sandbox.get_info):
        with pytest.raises(e2b.AuthenticationException, match="revoked"):
            refused()


@only_local
def test_a_signed_url_allows_one_operation_on_one_file_for_a_time(stack, api, sandbox):
    other_key = api.with_new_key()
    other = Sandbox.connect(Sandbox.create().sandbox_id, api_key=other_key.key)
    for each in (sandbox, other):
        upload_url = each.upload_url("a b/ü.txt", use_signature_expiration=100)
        assert stack.http.post(upload_url, files={"file": ("ignored", each.sandbox_id.encode())}).is_success
    url = other.download_url("a b/ü.txt")
    answer = stack.http.get(url)
    assert (answer.text, sandbox.files.read("a b/ü.txt")) == (other.sandbox_id, sandbox.sandbox_id)
    assert answer.headers["Content-Disposition"] == "attachment; filename*=utf-8''%C3%BC.txt"
    at_own_host = url.removeprefix(stack.origin)
    assert request_port(stack, other, 49983, at_own_host).text == other.sandbox_id

    refused = [
        stack.http.post(url, content=b"changed"),
        stack.http.get(url.replace("a%20b", "c")),
        stack.http.get(url + "&username=root"),
        stack.http.get(other.download_url("a b/ü.txt", use_signature_expiration=-5)),
        request_port(stack, sandbox, 49983, at_own_host),
    ]
    stack.api.delete(f"keys/{other_key.key_id}")
    assert {each.status_code for each in [*refused, stack.http.get(url)]} == {401}
    assert stack.http.get(url + "x").status_code == 400
    assert request_port(stack, sandbox, 49983, "/admin/").status_code == 501


@only_local
def test_a_call_that_is_malformed_changes_nothing(stack, sandbox):
    access = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}

    def post(path, content, **headers):
        headers = access | {name.replace("_", "-"): value for name, value in headers.items()}
        return stack.http.post(f"{stack.origin}/e2b/sandbox/{path}", content=content, headers=headers)

    sandbox.files.write("kept", "old")
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="kept"\r\n\r\nnew'
    for answer, words in [
        (post("files", part, Content_Type="multipart/form-data; boundary=b"), "not valid multipart"),
        (post("files", part, Content_Type="multipart/form-data"), "not valid multipart"),
        (post("files?path=kept", b"new", Content_Type="text/plain; charset*=bogus''%41"), "Content-Type"),
        (post("files?path=kept", gzip.compress(b"new")[:-4], Content_Encoding="gzip"), "cut short"),
        (post("files?path=" + "x" * 300, b"new"), "A name can be 255 bytes"),
        (post("filesystem.Filesystem/Remove", b'{"path": "kept\\u0000"}'), "NUL"),
        (post("filesystem.Filesystem/Remove", b'{"path": 1}'), "not valid"),
        (post("filesystem.Filesystem/Remove", b'{"x":' + b"[" * 100_000), "not valid"),
        (post("filesystem.Filesystem/Remove", b"{}"), "workspace itself"),
        (post("filesystem.Filesystem/Remove", b" " * 300_000), "256 KiB at most"),
        (post("filesystem.Filesystem/Format", b"{}"), "does not support"),
        (post("process.Process/Start", b"\0\0\0\0\x09{", Content_Type="application/connect+json"), "middle"),
    ]:
        assert words in answer.text
    assert [(each.name, each.size) for each in sandbox.files.list("")] == [("kept", 3)]
    assert sandbox.files.read("kept") == "old"

    # The SDK drops a request's body if the answer begins before it has been sent.
    with stack.connect() as early:
        head = {"Host": "localhost", "Transfer-Encoding": "chunked", **access}
        lines = "".join(f"{name}: {value}\r\n" for name, value in head.items())
        early.sendall(f"POST /e2b/sandbox/process.Process/Start HTTP/1.1\r\n{lines}\r\n".encode())
        assert select.select([early], [], [], 1)[0] == []


@needs_egress
def test_a_sandbox_can_go_without_the_internet(stack, api, sandbox):
    def egress(sandbox):
        if not stack.namespace:
            return "eth0" in sandbox.commands.run("ls /sys/class/net").stdout
        policy = stack.namespace.kubectl("get", "networkpolicy", f"kimo-{sandbox.sandbox_id}", "-ojson")
        return json.loads(policy)["spec"].get("egress")

    assert egress(sandbox)
    assert not egress(Sandbox.create(allow_internet_access=False))
    with pytest.raises(e2b.SandboxException, match="has no `egress`"):
        Sandbox.create(api.template()["name"], allow_internet_access=True)


@only_local
def test_a_port_gets_the_masked_host_and_not_the_traffic_token(stack, api):
    sandbox = Sandbox.create(
        network={"mask_request_host": "localhost:${PORT}", "allow_public_traffic": False}
    )
    echo = (
        "def do_GET(self): self.send_response(200); self.end_headers(); self.wfile.write(bytes(self.headers))"
    )
    serve = f"from http.server import *\nclass Echo(BaseHTTPRequestHandler):\n {echo}\n"
    sandbox.files.write("echo.py", f"{serve}HTTPServer(('', {(port := free_port())}), Echo).serve_forever()")
    sandbox.commands.run("python3 -S echo.py", background=True)
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}

    eventually(lambda: request_port(stack, sandbox, port, headers=token).is_success)
    headers = request_port(stack, sandbox, port, headers=token).text

    assert (headers.splitlines()[0], "token" in headers.lower()) == (f"Host: localhost:{port}", False)
    as_access = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox.traffic_access_token}
    assert stack.http.get(f"{stack.origin}/e2b/sandbox/health", headers=as_access).status_code == 401
    with pytest.raises(e2b.SandboxException, match="Must be a host"):
        Sandbox.create(network={"mask_request_host": "a\r\nInjected: b"})


def test_a_port_number_reaches_a_templates_port_and_never_its_service(stack, api):
    port = free_port()
    service = {"name": "db", "command": f"exec python3 -S -m http.server {port}"}
    sandbox = Sandbox.create(api.template(services=[service])["name"])
    sandbox.commands.run(f"until : </dev/tcp/127.0.0.1/{port}; do sleep 0.1; done")
    assert [request_port(stack, sandbox, each).status_code for each in (8000, port)] == [200, 502]
