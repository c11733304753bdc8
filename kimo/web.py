"""The server of the web process."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import uvicorn

from kimo import config
from kimo.config.serving import ShutdownTimeouts

# Long polls end this long before the shutdown's deadline, which leaves time to read their objects once more.
FINAL_POLL_S = 1


class WebServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Shut down gracefully, and answer the long polls just before their connections would be cut.

        Uvicorn does not document this method, so tests/kimo/test_private_apis.py pins it.
        """
        from kimo.core.scheduling.notifications import notifier  # Django is set up by now.

        left_s = self.config.timeout_lame_duck + (self.config.timeout_graceful_shutdown or 0)
        asyncio.get_running_loop().call_later(left_s - FINAL_POLL_S, notifier.close)
        await super().shutdown(sockets)


def serve(address: tuple[str, int] | str, timeouts: ShutdownTimeouts) -> None:
    """Serve Django on a host and port, or on a Unix socket, until a stop signal."""
    listener: dict[str, Any]
    if isinstance(address, str):
        config.home().prepare()
        listener = {"uds": address}
    else:
        listener = {"host": address[0], "port": address[1]}
    options = uvicorn.Config(
        "kimo.asgi:application",
        **listener,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_lame_duck=timeouts.delay_s,
        timeout_graceful_shutdown=timeouts.grace_s,
    )
    with suppress(KeyboardInterrupt):
        WebServer(options).run()
