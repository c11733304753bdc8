"""Reads a DNS query and writes its response. See RFC 1035, section 4."""

import re
import struct
from collections.abc import Iterable
from ipaddress import ip_address
from typing import NamedTuple

from environments.runtime.egress import MAX_NAME_CHARS

A, AAAA, INTERNET = 1, 28, 1
NO_ERROR, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3
IS_RESPONSE, OPCODE, RECURSION_DESIRED, RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
HEADER = struct.Struct("!6H")
MAX_LABEL_BYTES = 63
MAX_MESSAGE_BYTES = 2**16
# Short, since a change of a session's egress changes the answers.
TTL_S = 5
# So many fit in the 512 bytes that any client accepts, whatever the name's length.
MAX_ANSWERS = 8


class DnsQuery(NamedTuple):
    packet: bytes
    name: str
    """In lower case, with ? for each byte that no host name has."""
    record_type: int
    question: bytes

    def respond(self, code: int = NO_ERROR, addresses: Iterable[str] = ()) -> bytes:
        """Return a response with that code, and with those of the addresses that are of the asked type."""
        size = {A: 4, AAAA: 16}.get(self.record_type)
        packed = [data for each in addresses if len(data := ip_address(each).packed) == size][:MAX_ANSWERS]
        id, flags, *_ = HEADER.unpack_from(self.packet)
        flags = IS_RESPONSE | flags & RECURSION_DESIRED | RECURSION_AVAILABLE | code
        name_pointer = 0xC000 | HEADER.size
        record = struct.pack("!HHHIH", name_pointer, self.record_type, INTERNET, TTL_S, size or 0)
        answers = b"".join(record + data for data in packed)
        return HEADER.pack(id, flags, 1, len(packed), 0, 0) + self.question + answers


def parse_query(packet: bytes) -> DnsQuery | None:
    """Return the query in a message, or None unless that is a standard query with one question."""
    try:
        _, flags, questions, *_ = HEADER.unpack_from(packet)
        labels, offset = [], HEADER.size
        while size := packet[offset]:
            if size > MAX_LABEL_BYTES or offset + size - HEADER.size > MAX_NAME_CHARS:
                return None
            labels.append(re.sub(rb"[^a-z0-9_-]", b"?", packet[offset + 1 : offset + 1 + size].lower()))
            offset += 1 + size
        record_type, _ = struct.unpack_from("!HH", packet, offset + 1)
    except (IndexError, struct.error):
        return None
    if flags & (IS_RESPONSE | OPCODE) or questions != 1:
        return None
    return DnsQuery(packet, b".".join(labels).decode() or ".", record_type, packet[HEADER.size : offset + 5])
