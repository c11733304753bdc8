import gzip
import hashlib
import re
import shutil
import socket
import struct
import subprocess
from contextlib import ExitStack

import httpx
import psycopg
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.api import status_and_code
from tests.support.app import COMPRESSED
from tests.support.needs import need, only_local
from tests.support.waiting import ROOT, eventually, free_port

NEVER_READY = {"command": ["sleep", "600"]}


def request_head(environment, line):
    return f"{line} HTTP/1.1\r\nHost: {httpx.URL(environment.url).host}\r\n\r\n".encode()


def test_bytes_are_the_same_on_both_sides(stack):
    environment = stack.environment()
    assert stack.request(environment, "/a%2Fb?x=%20").json()["target"] == "/a%2Fb?x=%20"
    with stack.http.stream("GET", **stack.address(environment, "/gzip")) as response:
        assert response.headers.get_list("Set-Cookie") == [
            "a=1; Expires=Wed, 01 Jan 2031 00:00:00 GMT",
            "b=2",
        ]
        assert gzip.decompress(b"".join(response.iter_raw())) == gzip.decompress(COMPRESSED)
    part = stack.request(environment, "/range", headers={"Range": "bytes=10-19"})
    assert (part.status_code, part.content) == (206, bytes(range(10, 20)))


def test_memory_stays_flat_through_a_gibibyte_each_way(stack):
    environment, gateway, block = stack.sleeping(), stack.process("gateway"), bytes(range(256)) * 4096
    stack.request(stack.environment())
    digest, sizes = hashlib.sha256(), [gateway.memory_info().rss]

    def body():
        for _ in range(1024):
            digest.update(block), sizes.append(gateway.memory_info().rss)
            yield block

    assert stack.request(environment, method="POST", content=body()).json()["sha256"] == digest.hexdigest()
    with stack.http.stream("GET", **stack.address(environment, "/flood?mib=1024")) as response:
        received = sum(
            sizes.append(gateway.memory_info().rss) or len(part) for part in response.iter_raw(2**20)
        )
    assert received == 2**30
    assert max(sizes) - sizes[0] < 32 * 2**20


def test_clients_that_hang_up_leave_no_socket(stack):
    answering, waking = stack.environment().becomes("active"), stack.environment(NEVER_READY)
    gateway = stack.process("gateway")
    before = len(gateway.net_connections("tcp"))
    for batch in range(20):
        with ExitStack() as open_sockets:
            clients = [open_sockets.enter_context(stack.connect()) for _ in range(100)]
            for client in clients:
                client.sendall(
                    request_head(waking, "GET /")
                    if batch % 2
                    else request_head(answering, "GET /events?count=1")
                )
                if batch % 4 > 1:  # Half of the batches disconnect with a TCP reset.
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            assert batch % 2 or all(client.recv(12) == b"HTTP/1.1 200" for client in clients)
    eventually(lambda: len(gateway.net_connections("tcp")) <= before)
    assert stack.request(answering).is_success


@pytest.mark.parametrize("cause", ["disable", "revoke"])
def test_disabling_and_revoking_end_open_streams(stack, cause):
    project, visitor = stack.api.create("projects", name=cause), stack.api.with_new_key()
    # The app ignores SIGTERM, so that it is the gateway that closes the socket.
    environment = stack.environment(
        {"command": "trap '' TERM; exec python3 app.py"}, public=False, project=cause
    )
    token = {"Kimo-Token": visitor.key}
    with stack.websocket(environment, additional_headers=token, open_timeout=30) as open_socket:
        if cause == "disable":
            stack.api.post(f"projects/{project['id']}:disable")
        else:
            stack.api.delete(f"keys/{visitor.key_id}")
        with pytest.raises(ConnectionClosed):
            open_socket.recv(timeout=4)
    assert stack.request(environment, headers=token).status_code == {"disable": 403, "revoke": 401}[cause]


@only_local
def test_many_waiting_requests_hold_no_database_connection_and_starve_no_other_request(stack):
    environment = stack.environment(NEVER_READY)
    request = f"GET /api/v1/{environment.path}?wait=60 HTTP/1.1\r\nHost: localhost\r\n"
    with ExitStack() as open_sockets, psycopg.connect(stack.home.database_url, autocommit=True) as database:
        waiters = [open_sockets.enter_context(stack.connect()) for _ in range(200)]
        for waiter in waiters:
            waiter.sendall(f"{request}Authorization: Bearer {stack.api.key}\r\n\r\n".encode())
        assert eventually(lambda: stack.api.read("me"))["staff"]
        assert (
            database.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = 'kimo'").fetchone()[0]
            < 50
        )
        environment.do("suspend")
        assert {waiter.recv(12) for waiter in waiters} == {b"HTTP/1.1 200"}


@only_local
def test_an_api_body_is_bounded_and_may_be_chunked(stack):
    assert status_and_code(stack.api.post("templates", content=bytes(3 * 2**20))) == (413, "too_large")
    assert status_and_code(stack.api.post("templates", content=iter([bytes(2**20)] * 3))) == (
        413,
        "too_large",
    )
    assert stack.api.post("templates", content=iter([b'{"name":', b'"chunked"}'])).status_code == 201


def test_nginx_can_stand_in_for_the_gateway(stack, tmp_path):
    need(shutil.which("nginx"), "It needs nginx")
    environment, port = stack.sleeping(), free_port()
    server = (ROOT / "examples/nginx.conf").read_text()
    placeholders = {
        "KIMO": f"127.0.0.1:{stack.port}",
        "ENVIRONMENT": environment.id,
        "KEY": stack.api.key,
        "PORT": port,
    }
    server = re.sub(r"<(\w+)>", lambda name: str(placeholders[name[1]]), server)
    folders = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "conf").write_text(f"pid pid; events {{}} http {{ access_log off; {folders}\n{server} }}")
    options = ["-p", tmp_path, "-c", "conf", "-e", "stderr", "-g", "daemon off; master_process off;"]
    with subprocess.Popen(["nginx", *options]) as nginx:
        try:
            assert eventually(lambda: stack.http.get(f"http://127.0.0.1:{port}/").status_code) == 503
            answer = eventually(lambda: stack.http.get(f"http://127.0.0.1:{port}/a?b").raise_for_status())
        finally:
            nginx.terminate()
    assert answer.json()["target"] == "/a?b"
    assert stack.api.key not in answer.text
