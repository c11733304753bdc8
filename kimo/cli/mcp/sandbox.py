"""The named session that the MCP tools work in."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote

from kimo.cli import waiting
from kimo.cli.client import Api, Json
from kimo.cli.errors import ApiResponseError

WAIT_S = 30


@dataclass
class NamedSandbox:
    api: Api
    name: str
    template: str
    project: str | None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def start(self) -> str:
        """Return the API path of the running session, after creating, waking or resuming it if need be.

        Raises CliError if it cannot run.
        """
        with self._lock:
            session = self._wake_or_create()
            path = f"sessions/{session['id']}"
            if session["state"] == "paused":
                session = self.api.call("POST", f"{path}:resume", wait=WAIT_S)
            while session["state"] in ("pending", "provisioning", "snapshotting"):
                session = self.api.call_with_retry("GET", path, wait=WAIT_S)
        if session["state"] != "running":
            raise waiting.state_error(session)
        return path

    def _wake_or_create(self) -> Json:
        """Return the live session of the name. It is new if no earlier one has left files."""
        wake_path = f"sessions/{quote(self.name, safe='')}:wake"
        try:
            return self.api.call("POST", wake_path, project=self.project)
        except ApiResponseError as error:
            if error.status not in (404, 409):
                raise
        body = {"name": self.name, "template": self.template} | (
            {"project": self.project} if self.project else {}
        )
        try:
            return self.api.call("POST", "sessions", body)
        except ApiResponseError as error:
            if "name" in error.fields:  # Another conversation may have created it just now.
                with suppress(ApiResponseError):
                    return self.api.call("POST", wake_path, project=self.project)
            raise
