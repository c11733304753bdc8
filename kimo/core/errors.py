"""Errors for users. Each carries the HTTP status and the code that the API and the gateway respond with."""

from typing import Any


class KimoError(Exception):
    status = 400
    code = "invalid_request"
    retry_after_s: int | None = None

    def __init__(self, message: str, fields: dict[str, list[str]] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fields = fields

    @property
    def body(self) -> dict[str, Any]:
        error = {"code": self.code, "message": self.message}
        return {"error": {**error, "fields": self.fields} if self.fields else error}

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(self.retry_after_s)} if self.retry_after_s else {}


class Invalid(KimoError):
    @classmethod
    def field(cls, name: str, message: str) -> "Invalid":
        """Return an error about one field of the request."""
        return cls(f"{name}: {message}", {name: [message]})


class Unauthenticated(KimoError):
    status = 401
    code = "unauthenticated"

    @property
    def headers(self) -> dict[str, str]:
        return {"WWW-Authenticate": "Bearer"}


class SpendCapReached(KimoError):
    status = 402
    code = "spend_cap"


class Forbidden(KimoError):
    status = 403
    code = "forbidden"


class NotFound(KimoError):
    status = 404
    code = "not_found"


class MethodNotAllowed(KimoError):
    status = 405
    code = "method_not_allowed"


class InvalidTransition(KimoError):
    status = 409
    code = "invalid_state_transition"


class TooLarge(KimoError):
    status = 413
    code = "too_large"


class QuotaExceeded(KimoError):
    status = 429
    code = "quota_exceeded"


class RateLimited(QuotaExceeded):
    code = "rate_limited"

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(f"{message} Try again in {retry_after_s} s.")
        self.retry_after_s = retry_after_s


class Unavailable(KimoError):
    status = 503
    code = "unavailable"
    retry_after_s: int | None = 2


class NotReady(Unavailable):
    code = "not_ready"
    retry_after_s = 1


class TryAgainSoon(NotReady):
    """Nothing has been done. The API waits for the object `subject` to change, and repeats the request."""

    def __init__(self, message: str, subject: str) -> None:
        super().__init__(message)
        self.subject = subject


class DiskFull(Unavailable):
    code = "disk_full"
    retry_after_s = 30


class DatabaseUnavailable(Unavailable):
    def __init__(self) -> None:
        super().__init__("Kimo's database cannot be reached.")
