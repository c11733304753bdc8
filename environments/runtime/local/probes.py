import asyncio
from urllib.parse import quote

from environments.runtime.local.engine import Sandbox

TIMEOUT_S = 1


async def passes(sandbox: Sandbox, port: int, path: str | None) -> bool:
    """Return whether the port accepts a connection, or with a path, answers a GET with 2xx or 3xx."""
    try:
        async with asyncio.timeout(TIMEOUT_S):
            reader, writer = await sandbox.connect(port)
            try:
                if path is None:
                    return True
                target = quote(path, safe="/?&=%:;,+@")
                head = f"GET {target} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n\r\n"
                writer.write(head.encode())
                status_line = await reader.readline()
                await reader.read(2**16)  # Apps log an error if their response is cut off.
                return 200 <= int(status_line.split()[1]) < 400
            finally:
                writer.close()
    except (OSError, ValueError, IndexError):
        return False
