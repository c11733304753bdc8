"""Lets a waiting request give up its thread, which Django would keep until it has sent the response."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from asgiref.sync import ThreadSensitiveContext

from kimo.core.api.body_limits import Application, Receive, Send


class RequestThread(Executor):
    """Runs one request's synchronous code on one thread, which starts with the first call that needs it."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._pool.submit(function, *args, **kwargs)

    def release(self) -> None:
        """Let the thread end once it is idle. A later call starts another."""
        self._pool.shutdown(wait=False)
        self._pool = ThreadPoolExecutor(1)


_current: ContextVar[RequestThread] = ContextVar("request_thread")


def use_request_threads(application: Application) -> Application:
    """Wrap Django's application so that each request runs its synchronous code on a RequestThread."""

    async def with_thread(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        _current.set(thread := RequestThread())
        try:
            async with ThreadSensitiveContext(executor=thread):
                await application(scope, receive, send)
        finally:
            thread.release()

    return with_thread


def release_thread() -> None:
    """End the current request's thread. Under WSGI there is none to end."""
    if thread := _current.get(None):
        thread.release()
