"""The server of the web process."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import uvicorn

from kimo import config
from kimo.config.serving import Stop

# For the last look at what a held answer waits for.
LAST_LOOK_S = 1


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        from kimo.core.scheduling.notifications import notifier  # Django is set up by now.

        left_s = self.config.timeout_lame_duck + (self.config.timeout_graceful_shutdown or 0)
        asyncio.get_running_loop().call_later(left_s - LAST_LOOK_S, notifier.close)
        await super().shutdown(sockets)


def serve(address: tuple[str, int] | str, stop: Stop) -> None:
    place: dict[str, Any]
    if isinstance(address, str):
        config.home().prepare()
        place = {"uds": address}
    else:
        place = {"host": address[0], "port": address[1]}
    options = uvicorn.Config(
        "kimo.asgi:application",
        **place,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_lame_duck=stop.delay_s,
        timeout_graceful_shutdown=stop.grace_s,
    )
    with suppress(KeyboardInterrupt):
        Server(options).run()
