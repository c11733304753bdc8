"""A program for the Python SDK before 2.51. With $TLS_PORT, each connection goes there, in place of DNS."""

import os
import socket
import ssl
import urllib.request

import e2b
from e2b import Sandbox

if port := os.environ.get("TLS_PORT"):
    socket.getaddrinfo = lambda *_, **__: [
        (socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", int(port)))
    ]
    ssl.SSLContext.wrap_socket = lambda self, plain, wrap=ssl.SSLContext.wrap_socket, **_: wrap(
        self, plain, server_hostname="localhost"
    )

sandbox = Sandbox.create(os.environ["TEMPLATE"], envs={"GREETING": "hello"}, metadata={"sdk": "early"})
sandbox.files.write("a b/note", "kept")
print(sandbox.commands.run("echo $GREETING $(cat 'a b/note')").stdout.strip())
print(*[each.name for each in sandbox.files.list("a b")], sandbox.files.exists("nothing"))
print(urllib.request.urlopen(sandbox.download_url("a b/note")).read().decode())
sandbox.beta_pause()
print(*[each.state.value for each in Sandbox.list().next_items()])
sandbox = Sandbox.connect(sandbox.sandbox_id)
sandbox.set_timeout(100)
print(Sandbox.connect(sandbox.sandbox_id).files.read("a b/note"), sandbox.get_info().metadata["sdk"])
try:
    sandbox.commands.run("exit 3")
except e2b.CommandExitException as failure:
    print(failure.exit_code)
print(sandbox.kill(), sandbox.is_running())
