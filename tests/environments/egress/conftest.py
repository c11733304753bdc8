import asyncio

import pytest

from environments.runtime.egress_filter.upstream import Outside
from tests.support.egress import Site


class PretendOutside(Outside):
    """Knows a few names, and takes a connection to any of their addresses to a site on loopback."""

    def __init__(self, ports):
        self.ports, self.asked, self.connected = ports, [], []
        self.names = {"site.test": ["203.0.113.10"], "other.test": ["198.51.100.10"]}
        self.names |= {"intranet.test": ["192.168.7.7"]}

    async def look_up(self, name):
        self.asked.append(name)
        return self.names.get(name, [])

    async def connect(self, address, port):
        self.connected.append(address)
        return await asyncio.open_connection("127.0.0.1", self.ports[port])

    async def forward(self, query, *, over_tcp):
        self.asked.append(query)
        raise OSError


@pytest.fixture
def outside(tmp_path):
    with Site(("127.0.0.1", 0)) as plain, Site(("127.0.0.1", 0), tmp_path) as secure:
        yield PretendOutside({80: plain.server_port, 443: secure.server_port})
