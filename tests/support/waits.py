"""Opens many API requests at once, with one connection each."""

import asyncio
import resource
from collections import Counter


def send_at_once(port, key, paths):
    """GET each of the API's paths, and return how many responses had each status."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)

    async def get(path):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"Host: localhost:{port}\r\nAuthorization: Bearer {key}\r\nConnection: close"
        writer.write(f"GET /api/v1/{path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        response = await reader.read()
        writer.close()
        return int(response[9:12])

    async def get_all():
        async with asyncio.timeout(120):
            return Counter(await asyncio.gather(*map(get, paths)))

    return asyncio.run(get_all())
