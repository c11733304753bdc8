from kimo.core.errors import KimoError


class Unsupported(KimoError):
    status = 501
    code = "unsupported"

    def __init__(self, what: str, instead: str = "") -> None:
        super().__init__(f"Kimo does not support {what}. {instead}".strip())


class NotRunning(KimoError):
    """The SDK knows this case by its status, and by the words "was not found"."""

    status = 502
    code = "not_running"

    def __init__(self, why: str) -> None:
        super().__init__(f"A running sandbox was not found. {why}")


class TimedOut(KimoError):
    status = 504
    code = "timed_out"
