import asyncio
from urllib.parse import quote

TIMEOUT_S = 1


async def passes(host: str, port: int, path: str | None) -> bool:
    """A TCP connection, or with a path, a GET that answers 2xx or 3xx."""
    try:
        async with asyncio.timeout(TIMEOUT_S):
            reader, writer = await asyncio.open_connection(host, port)
            try:
                if path is None:
                    return True
                target = quote(path, safe="/?&=%:;,+@")
                head = f"GET {target} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n"
                writer.write(head.encode())
                status_line = await reader.readline()
                await reader.read(2**16)  # Apps log an error if their answer is cut off.
                return 200 <= int(status_line.split()[1]) < 400
            finally:
                writer.close()
    except (OSError, ValueError, IndexError):
        return False
