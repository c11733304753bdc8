"""A proxy between Kimo and the real API server, which injects faults on demand."""

import asyncio
import base64
import json
import ssl
import threading
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}


class FaultProxy:
    def __init__(self, namespace):
        self.fault, self.calls = None, []
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        port = asyncio.run_coroutine_threadsafe(self._start(namespace.server), self.loop).result()
        self.kubeconfig = namespace.write_kubeconfig(f"proxy-{port}", {"server": f"http://127.0.0.1:{port}"})

    @contextmanager
    def failing(self, fault):
        """Inject a fault: "error" answers 500, "silence" hangs watches, and "expired" gives watches 410."""
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None

    def close(self):
        for closing in (self.session.close(), self.runner.cleanup()):
            asyncio.run_coroutine_threadsafe(closing, self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)

    async def _start(self, server):
        trust = ssl.create_default_context(
            cadata=base64.b64decode(server["certificate-authority-data"]).decode()
        )
        self.session = aiohttp.ClientSession(server["server"], connector=aiohttp.TCPConnector(ssl=trust))
        self.runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1
        )
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        return self.runner.addresses[0][1]

    async def _handle(self, request):
        is_watch = "watch" in request.query
        self.calls.append(("WATCH" if is_watch else request.method, request.path))
        if self.fault == "error":
            return web.json_response({"kind": "Status", "code": 500, "message": "etcd is unwell"}, status=500)
        if is_watch and self.fault == "expired":
            return web.Response(text=json.dumps(EXPIRED) + "\n")
        if "Upgrade" in request.headers:
            return await self._relay_socket(request)
        headers = {
            name: request.headers[name]
            for name in ("Authorization", "Content-Type")
            if name in request.headers
        }
        body = await request.content.read() or None
        async with self.session.request(request.method, request.rel_url, data=body, headers=headers) as real:
            response = web.StreamResponse(status=real.status)
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in real.content.iter_any():
                    await self._hang_if_silenced(is_watch)
                    await response.write(chunk)
                await self._hang_if_silenced(is_watch)
            return response

    async def _relay_socket(self, request):
        protocols = [request.headers["Sec-WebSocket-Protocol"]]
        headers, ours = (
            {"Authorization": request.headers["Authorization"]},
            web.WebSocketResponse(protocols=protocols),
        )

        async def copy(source, target):
            with suppress(ConnectionError):
                async for message in source:
                    if message.type == aiohttp.WSMsgType.BINARY:
                        await target.send_bytes(message.data)
            await target.close()

        try:
            async with self.session.ws_connect(request.rel_url, protocols=protocols, headers=headers) as real:
                await ours.prepare(request)
                await asyncio.gather(copy(ours, real), copy(real, ours))
        except aiohttp.WSServerHandshakeError as error:
            return web.Response(status=error.status, text=error.message)
        return ours

    async def _hang_if_silenced(self, is_watch):
        if is_watch and self.fault == "silence":
            await asyncio.Future()  # This waits until the client disconnects.
