"""The gateway's limits and timeouts, and the errors that only the gateway answers with."""

from django.conf import settings

from kimo.core.errors import KimoError, Unavailable

MAX_HEAD_BYTES = 64 * 2**10
MAX_UNSENT_BYTES = 64 * 2**10
# A request is held while it waits for its workload to accept connections.
MAX_HELD_PER_WORKLOAD = 1024
MAX_HELD = 4096
# This many are held even past MAX_HELD, so that one tenant's traffic cannot keep another's app asleep.
ALWAYS_HELD_PER_WORKLOAD = 8

HEAD_TIMEOUT_S = 15
KEEPALIVE_TIMEOUT_S = settings.KEEPALIVE_S
BODY_TIMEOUT_S = 60
RESPONSE_TIMEOUT_S = 3600
HOLD_TIMEOUT_S = 120
CONNECT_TIMEOUT_S = 5
# How long a pod that Kubernetes calls ready may refuse connections.
REFUSED_TIMEOUT_S = 5
# How long a pod that is being replaced has to finish its responses.
DRAIN_TIMEOUT_S = 6
LINGER_S = 2


class HeadTooLarge(KimoError):
    status = 431
    code = "too_large"

    def __init__(self) -> None:
        super().__init__(f"A request's address and headers can be {MAX_HEAD_BYTES // 2**10} KiB at most.")


class RequestTimeout(KimoError):
    status = 408
    code = "request_timeout"


class BadGateway(KimoError):
    status = 502
    code = "bad_gateway"


class GatewayTimeout(KimoError):
    status = 504
    code = "gateway_timeout"


class TooManyWaiting(Unavailable):
    code = "too_many_waiting"


class TargetFailed(Unavailable):
    retry_after_s = 5

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(f"{reason}. Fix that, then retry the {kind}.")
        self.code = f"{kind}_failed"
