"""The node's client for the API server."""

import asyncio
import json
import ssl
import sys
from contextlib import suppress

import aiohttp


class Api:
    def __init__(self, kubeconfig):
        config = json.loads(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        trust = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self.session = aiohttp.ClientSession(
            cluster["server"],
            connector=aiohttp.TCPConnector(ssl=trust),
            headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**22,
        )

    async def call(self, method, path, body=None, **query):
        """Return the response's JSON, or None on an error. Errors other than 404 and 409 are printed."""
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        async with self.session.request(method, path, json=body, params=query, headers=headers) as response:
            if response.status >= 400 and response.status not in (404, 409):
                print(method, path, await response.text(), file=sys.stderr)
            return await response.json() if response.ok else None

    async def follow(self, path, handle, **query):
        """List and watch `path` forever, and await `handle(object, is_gone)` for each change."""
        known = {}
        while True:
            with suppress(aiohttp.ClientError):
                listing = await self.call("GET", path, **query)
                present = {item["metadata"]["uid"]: item for item in listing["items"]}
                for uid, item in (known | present).items():
                    await handle(item, uid not in present)
                known = present
                watch = {"watch": "1", "resourceVersion": listing["metadata"]["resourceVersion"], **query}
                async with self.session.get(path, params=watch) as response:
                    async for line in response.content:
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            break
                        item, gone = event["object"], event["type"] == "DELETED"
                        known[item["metadata"]["uid"]] = item
                        if gone:
                            del known[item["metadata"]["uid"]]
                        await handle(item, gone)
            await asyncio.sleep(0.2)
