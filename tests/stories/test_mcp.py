"""Drives `kimo mcp` with the MCP SDK's client, as an agent's host does."""

import asyncio
import base64
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from mcp import Client, StdioServerParameters

from tests.support.needs import only_local
from tests.support.waiting import eventually, free_port

CHART = "import matplotlib.pyplot as plt; plt.plot([1, answer]); plt.savefig('chart.png'); plt.show()"


def converse(stack, api, conversation):
    """Start `kimo mcp`, and return what the conversation returns. It is given a client."""
    variables = {"KIMO_URL": stack.origin, "KIMO_API_KEY": api.key}
    server = StdioServerParameters(command=sys.executable, args=["-m", "kimo", "mcp"], env=variables)

    async def connect():
        async with Client(server) as client:
            return await conversation(client)

    with ThreadPoolExecutor(1) as thread:  # Playwright may have left an event loop on the main thread.
        return thread.submit(asyncio.run, connect()).result()


async def call(client, tool, *, is_error=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == is_error, result
    return "|".join(each.text if each.type == "text" else each.mime_type for each in result.content)


@only_local
@pytest.mark.usefixtures("interpreter_packages")
def test_an_agent_works_in_a_sandbox_and_finds_its_files_in_the_next_conversation(stack, agent_api):
    port = free_port()

    async def first(client):
        assert len((await client.list_tools()).tools) == 6
        assert agent_api.all("sessions") == []
        await call(client, "write_file", path="/home/user/site/a #ü.txt", content="kept")
        assert await call(
            client, "run_command", command="cat site/*; echo no >&2; exit 3", is_error=True
        ) == ("kept|Standard error:\nno\n|It exited with code 3.")
        assert await call(client, "run_code", code="answer = 6 * 7; answer") == "42"
        assert "ZeroDivisionError" in await call(client, "run_code", code="answer / 0", is_error=True)
        [chart] = (await client.call_tool("run_code", {"code": CHART})).content
        assert base64.b64decode(chart.data).startswith(b"\x89PNG")
        assert await call(client, "read_file", path="chart.png") == "image/png"
        assert await call(client, "read_file", path="./site") == "a #ü.txt (4 bytes)"
        assert "outside the workspace" in await call(client, "read_file", path="a/../../x", is_error=True)
        assert "timeout" in await call(client, "run_command", command="sleep 9", timeout_s=0.1, is_error=True)

        with suppress(TimeoutError):
            await asyncio.wait_for(call(client, "run_command", command="sleep 100"), 1)
        await asyncio.to_thread(
            eventually, lambda: {run["ended_at"] is None for run in agent_api.all("runs")} == {False}
        )

        await call(client, "run_command", command=f"python3 -S -m http.server {port} >log 2>&1 &")
        address, link = re.findall(r"http://\S+", await call(client, "get_preview_url", port=port))
        cookie = (
            stack.request(address, "/" + link.removeprefix(address)).headers["Set-Cookie"].partition(";")[0]
        )
        assert stack.request(address).status_code == 401
        eventually(lambda: "chart.png" in stack.request(address, headers={"Cookie": cookie}).text)
        return re.search(r"snp-\w+", await call(client, "snapshot", name="saved"))[0]

    snapshot_id = converse(stack, agent_api, first)
    assert agent_api.read(f"snapshots/{snapshot_id}")["name"] == "saved"
    agent_api.delete("sessions/mcp", params={"final_snapshot": True})  # It sleeps, as it would when idle.

    assert (
        converse(stack, agent_api, lambda client: call(client, "read_file", path="site/a #ü.txt")) == "kept"
    )
    assert len(agent_api.all("sessions", name="mcp")) == 2
