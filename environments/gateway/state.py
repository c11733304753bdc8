"""The state that all connections of one gateway share."""

import logging
import time

from django.conf import settings

from environments.gateway.activity import ActivityRecorder
from environments.gateway.turns import Turns

request_log = logging.getLogger("kimo.request")


class GatewayState:
    def __init__(self) -> None:
        self.now = time.monotonic()
        """The monotonic time of the last tick: exact enough for timeouts, and free for a request to read."""
        self.scheme = settings.PUBLIC_URL.scheme.encode()
        self.logs_requests = request_log.isEnabledFor(logging.INFO)
        self.is_stopping = False
        self.activity = ActivityRecorder()
        self.turns = Turns()
