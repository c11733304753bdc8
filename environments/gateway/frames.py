"""Just enough of WebSocket framing to tell messages from pings. The bytes themselves pass unchanged."""

CLOSE_OPCODE = 8
FIRST_CONTROL_OPCODE = 8
EXTENDED_LENGTH_BYTES = {126: 2, 127: 8}
GOING_AWAY = b"\x88\x02" + (1001).to_bytes(2)


class FrameTracker:
    """Tracks the frame boundaries in one direction of a WebSocket."""

    def __init__(self) -> None:
        self._header = b""
        self._payload_left = 0
        self._opcode = 0
        self._closed = False

    @property
    def can_close(self) -> bool:
        """Whether a close frame can be inserted: the stream is between frames, and has not had one."""
        return not (self._header or self._payload_left or self._closed)

    def scan_for_data(self, chunk: bytes) -> bool:
        """Advance over the stream's next bytes, and return whether any belong to a data frame."""
        data, self._header = self._header + chunk, b""
        has_data = bool(data) and self._payload_left > 0 and self._opcode < FIRST_CONTROL_OPCODE
        position = self._payload_left
        while position < len(data):
            header = data[position : position + 14]
            masked, length = divmod(header[1], 128) if len(header) > 1 else (0, 0)
            extended = EXTENDED_LENGTH_BYTES.get(length, 0)
            header_size = 2 + extended + 4 * masked
            if len(header) < header_size:
                self._header, position = header, len(data)
                break
            self._opcode = header[0] & 0x0F
            self._closed |= self._opcode == CLOSE_OPCODE
            has_data |= self._opcode < FIRST_CONTROL_OPCODE
            position += header_size + (int.from_bytes(header[2 : 2 + extended]) if extended else length)
        self._payload_left = position - len(data)
        return has_data
