"""The kubelet endpoints: logs and exec for the API server, and pods and their stats for a meter."""

import asyncio
import json
import math
import os
import time
from contextlib import suppress

from aiohttp import web

from tests.cluster.node import access
from tests.cluster.node.sandbox import reader_of

STDIN, STDOUT, STDERR, STATUS, CLOSE = 0, 1, 2, 3, 255
RUNTIME_CACHE_S = 3


async def serve(node):
    """Start the kubelet's HTTPS server, and return its port.

    Logs and exec are open to all, since the test cluster's API server has no certificate to show a kubelet.
    """
    cached_pods, cached_at = [], -math.inf

    def container_of(request):
        where = request.match_info
        for pod in reversed(node.pods.values()):
            if (pod.namespace, pod.name) == (where["namespace"], where["pod"]):
                if not (container := pod.containers[where["container"]]).process:
                    raise web.HTTPBadRequest(text=f'container "{container.name}" is waiting to start')
                return container
        raise web.HTTPNotFound(text="pod does not exist")

    async def logs(request):
        container, query = container_of(request), request.query
        # During a back-off, a kubelet counts the run that has just ended as the previous one too.
        is_older = query.get("previous") == "true" and "waiting" not in container.status["state"]
        log = container.previous_log if is_older else container.log
        if log is None:
            raise web.HTTPBadRequest(text="previous terminated container not found")
        if query.get("follow") == "true":
            await (response := web.StreamResponse()).prepare(request)
            with suppress(ConnectionError):
                async for chunk in log.follow(query):
                    await response.write(chunk)
            return response
        text = b"".join(bytes(log).splitlines(keepends=True)[-int(query.get("tailLines", 0)) :])
        return web.Response(body=text[: int(query.get("limitBytes", len(text)))])

    async def execute(request):
        container = container_of(request)
        if "running" not in container.status["state"]:
            raise web.HTTPInternalServerError(text=f'container not found ("{container.name}")')
        socket = web.WebSocketResponse(protocols=["v5.channel.k8s.io", "v4.channel.k8s.io"])
        await socket.prepare(request)
        await asyncio.sleep(node.start_delay_s / 5)
        with suppress(ConnectionResetError):  # The caller has been killed.
            await _execute(
                container, request.query.getall("command"), socket, has_input=request.query.get("input")
            )
        return socket

    async def pods(request):
        """List the pods, with the status that the API server last reported."""
        return web.json_response({"kind": "PodList", "items": [pod.manifest for pod in node.pods.values()]})

    async def running_pods(request):
        """List the running pods from a cache, which gets as old as a kubelet's ever does."""
        nonlocal cached_pods, cached_at
        if time.monotonic() - cached_at > RUNTIME_CACHE_S:
            cached_at, cached_pods = time.monotonic(), list_running()
        return web.json_response({"kind": "PodList", "items": cached_pods or None})

    def list_running():
        """Return the running pods as a container runtime knows them, with no labels and no status."""
        return [
            {
                "metadata": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
                "spec": {"containers": alive},
            }
            for pod in node.pods.values()
            if (alive := [{"name": name} for name, each in pod.containers.items() if each.is_alive()])
        ]

    async def stats(request):
        is_brief = request.query.get("only_cpu_and_memory") == "true"
        live_pods = [pod for pod in node.pods.values() if pod.ip and not pod.ended]
        running = [pod.stats.summarize(only_cpu_and_memory=is_brief) for pod in live_pods]
        return web.json_response({"node": {"nodeName": node.name}, "pods": running})

    app, guard = web.Application(), access.Access(node).guard
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", logs)
    app.router.add_route("*", "/exec/{namespace}/{pod}/{container}", execute)
    app.router.add_get("/pods", guard("pods", pods))
    app.router.add_get("/runningpods/", guard("pods", running_pods))
    app.router.add_get("/stats/summary", guard("stats", stats))
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=access.tls_context(node.folder)).start()
    return runner.addresses[0][1]


async def _execute(container, command, socket, *, has_input):
    (their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe(), os.pipe()
    process = await container.execute(command, their_stdin, their_stdout, their_stderr)
    for descriptor in (their_stdin, their_stdout, their_stderr):
        os.close(descriptor)
    feed, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, os.fdopen(stdin, "wb"))

    async def forward_input():
        async for message in socket:
            data = message.data if isinstance(message.data, bytes) else message.data.encode()
            feed.close() if data == bytes([CLOSE, STDIN]) else feed.write(
                data[1:] if data[0] == STDIN else b""
            )

    async def send(channel, descriptor):
        reader = await reader_of(descriptor)
        while chunk := await reader.read(2**15):
            await socket.send_bytes(bytes([channel]) + chunk)

    if not has_input:
        feed.close()
    input_task = asyncio.create_task(forward_input())
    code, *_ = await asyncio.gather(process.exit, send(STDOUT, stdout), send(STDERR, stderr))
    causes = [{"reason": "ExitCode", "message": str(code)}]
    failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    await socket.send_bytes(bytes([STATUS]) + json.dumps(failure if code else {"status": "Success"}).encode())
    await socket.close()
    input_task.cancel()
    feed.close()
