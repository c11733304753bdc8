"""Keeps Kimo's cookies from a pod that a browser reaches directly, and not through the gateway.

A browser sends a host's cookies to every port of that host, and pods listen on the console's machine.
"""

NAMES = (b" kimo_session=", b" kimo_csrf=", b" kimo_login=", b" kimo_ports=")
VALUE_BYTES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_:.-"
# A name or the end of a Host line that is split between two chunks is shorter than this.
OVERLAP_BYTES = 16


class CookieMask:
    """Overwrites the values of those cookies in one connection, without holding back any byte.

    It begins at a Host header with the listener's own port. A browser sends that before the cookies, and
    the gateway never does, so an upload through the gateway is left alone.
    """

    def __init__(self, port: int) -> None:
        self._end_of_host, self._is_direct, self._earlier = b":%d\r\n" % port, False, b""

    def apply(self, chunk: bytes) -> bytes:
        """Return the connection's next bytes, with an x in place of each that belongs to such a value."""
        data, skipped = self._earlier + chunk, len(self._earlier)
        self._earlier = data[-OVERLAP_BYTES:]
        self._is_direct = self._is_direct or self._end_of_host in data
        if not self._is_direct:
            return chunk
        for name in NAMES:
            first, *rest = data.split(name)
            tails = [each.lstrip(VALUE_BYTES) for each in rest]
            data = name.join(
                [first, *(tail.rjust(len(each), b"x") for tail, each in zip(tails, rest, strict=True))]
            )
            if tails and not tails[-1]:  # The value may go on in the next chunk.
                self._earlier = name
        return data[skipped:]
