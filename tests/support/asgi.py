"""Serves Kimo over ASGI in this process. Uploads and file routes do not work over WSGI."""

import asyncio
import threading

import httpx

from kimo.asgi import application


class AsgiTransport(httpx.BaseTransport):
    def __enter__(self):
        self.inner, self.loop = httpx.ASGITransport(application), asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._cancel_other_tasks(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def handle_request(self, request):
        request.read()
        return asyncio.run_coroutine_threadsafe(self._exchange(request), self.loop).result()

    async def _exchange(self, request):
        response = await self.inner.handle_async_request(request)
        body = httpx.ByteStream(b"".join([part async for part in response.stream]))
        return httpx.Response(response.status_code, headers=response.headers, stream=body)

    async def _cancel_other_tasks(self):
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
