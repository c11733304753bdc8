from kimo.core.errors import KimoError


class Unsupported(KimoError):
    status = 501
    code = "unsupported"

    def __init__(self, feature: str, alternative: str = "") -> None:
        super().__init__(f"Kimo does not support {feature}. {alternative}".strip())


class NotRunning(KimoError):
    """The sandbox is not running. The SDK recognises this by the status and the words "was not found"."""

    status = 502
    code = "not_running"

    def __init__(self, reason: str) -> None:
        super().__init__(f"A running sandbox was not found. {reason}")


class SandboxTimeout(KimoError):
    status = 504
    code = "timed_out"
