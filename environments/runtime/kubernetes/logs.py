"""Reads and follows a container's log. A line's cursor is the kubelet's timestamp of it, in nanoseconds."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime

from environments.runtime.kubernetes.client import KubernetesClient
from environments.runtime.log_lines import LogLines, split_lines
from environments.runtime.workloads import MAX_LOG_BYTES

# A line with no timestamp is not the container's output, but a message of the kubelet's own.
STAMPED_LINE = re.compile(rb"([\dT:-]{19})\.(\d{9})(Z|[+-]\d\d:\d\d) (.*)")


def tail(client: KubernetesClient, path: str, container: str, lines: int, **query: str) -> bytes:
    """Return the last `lines`, or fewer if those are over MAX_LOG_BYTES. Only a lone line is ever cut."""
    while True:
        output = client.call(
            "GET", path, container=container, tailLines=lines, limitBytes=MAX_LOG_BYTES, **query
        )
        if len(output) < MAX_LOG_BYTES or lines == 1:
            return output
        lines //= 2  # The kubelet has cut off the newest lines.


async def follow(
    client: KubernetesClient, path: str, container: str, lines: int | None, after: int, has_restarted: bool
) -> AsyncGenerator[LogLines, None]:
    """Yield the last `lines`, or with None all past the cursor `after`, and go on until the container exits.

    With None, the run before a restart comes first, since it may have ended before anyone followed it.
    """
    since = datetime.fromtimestamp(after // 10**9, UTC).isoformat()
    query = {"tailLines": lines} if lines else {"sinceTime": since}
    for previous in ["true", "false"] if has_restarted and not lines else ["false"]:
        log = client.follow_log(path, container=container, timestamps="true", previous=previous, **query)
        cursor = 0
        async with aclosing(log):
            async for stamped in split_lines(log):
                batch = []
                for match in filter(None, (STAMPED_LINE.fullmatch(line) for _, line in stamped)):
                    seconds = int(datetime.fromisoformat((match[1] + match[3]).decode()).timestamp())
                    # Timestamps can repeat, and those of stdout and stderr can be out of order.
                    cursor = max(seconds * 10**9 + int(match[2]), cursor + 1)
                    if cursor > after:
                        batch.append((cursor, match[4]))
                yield batch
        after = max(after, cursor)
