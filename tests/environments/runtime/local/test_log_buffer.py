"""A local pod's log is read from the start of a line, as long as that start is kept."""

import asyncio
import os
from unittest.mock import AsyncMock, Mock

import pytest

from environments.runtime.local.log_buffer import LogBuffer

LINES = [b"line %03d token=secret\n" % number for number in range(100)]


async def filled_buffer():
    buffer = LogBuffer()
    with buffer.pipe() as descriptor:
        os.write(descriptor, b"".join(LINES))
    await buffer.wait_for_eof()
    buffer.close()
    return buffer


def follow(buffer, lines=None, after=0):
    """Return the first offset that a follower is sent, and the lines."""
    writer = Mock(drain=AsyncMock())
    asyncio.run(buffer.follow(lines, after, Mock(at_eof=lambda: False), writer))
    header, *output = b"".join(call.args[0] for call in writer.write.call_args_list).splitlines(keepends=True)
    return int(header.split()[0]), output


@pytest.mark.parametrize("into_line", [0, 1, 16, len(LINES[0]) - 1])
def test_a_cursor_within_a_line_gives_that_whole_line(into_line):
    buffer = asyncio.run(filled_buffer())
    first, _ = follow(buffer)

    assert follow(buffer, after=first + 98 * len(LINES[0]) + into_line)[1] == LINES[98:]


def test_a_log_whose_start_was_dropped_begins_with_a_whole_line(monkeypatch):
    monkeypatch.setattr("environments.runtime.local.log_buffer.MAX_LOG_BYTES", 3 * len(LINES[0]) + 4)
    buffer = asyncio.run(filled_buffer())

    assert buffer.tail(50).encode() == b"".join(LINES[-3:])
    assert follow(buffer)[1] == follow(buffer, lines=50)[1] == LINES[-3:]


def test_a_line_that_is_over_the_limit_alone_gives_its_end(monkeypatch):
    monkeypatch.setattr("environments.runtime.local.log_buffer.MAX_LOG_BYTES", 10)

    assert asyncio.run(filled_buffer()).tail(50).encode() == LINES[-1][-10:]
