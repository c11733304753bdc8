"""What a value of `egress` means: the host names and the address ranges that a pod may reach.

A list has host names, wildcards such as `*.example.com`, CIDRs, `*` for all that `true` opens, and `!CIDR`
for addresses that neither `*` nor a name opens.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import collapse_addresses, ip_network
from typing import Any, NamedTuple

from kimo.core.networks import EVERYWHERE, METADATA, PRIVATE

Egress = bool | tuple[str, ...]

ANYWHERE, EXCEPT = "*", "!"
DNS_PORT, HTTP_PORT, TLS_PORT = 53, 80, 443
MAX_NAME_CHARS = 253
# The last label begins with a letter, so that no form of an IP address passes for a name.
HOST_NAME = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)+[a-z][a-z0-9-]{0,62}")


class EgressRules(NamedTuple):
    """The entries of an `egress`, by their kind."""

    is_open: bool
    """Whether it has DNS and all public addresses."""
    names: tuple[str, ...]
    networks: tuple[str, ...]
    excluded: tuple[str, ...]

    @property
    def has_dns(self) -> bool:
        return self.is_open or bool(self.names)

    def reaches(self, network: str) -> bool:
        """Return whether the pod may connect straight to every address of that CIDR, or to that address."""
        is_excluded = any(ip_network(network).overlaps(ip_network(each)) for each in self.excluded)
        return is_within(network, self.networks) or (self.is_open and is_public(network) and not is_excluded)


def parse(allowed: Egress) -> EgressRules:
    """Return the rules of a value whose entries `normalize` has returned."""
    entries = entries_of(allowed)
    excluded = tuple(each[1:] for each in entries if each.startswith(EXCEPT))
    rest = [each for each in entries if each != ANYWHERE and not each.startswith(EXCEPT)]
    names, networks = (tuple(each for each in rest if ("/" in each) is flag) for flag in (False, True))
    return EgressRules(ANYWHERE in entries, names, networks, excluded)


def normalize(entry: str) -> str:
    """Return an entry of a list in its stored form. Raises ValueError, with a sentence for the user."""
    text = entry.strip().lower()
    with suppress(ValueError):
        if "%" not in text:
            network = ip_network(text.removeprefix(EXCEPT), strict=False)
            return f"{EXCEPT if text.startswith(EXCEPT) else ''}{network}"
    if text == ANYWHERE or is_host_name(text.removesuffix(".").replace("*.", "x.", text.startswith("*."))):
        return text.removesuffix(".")
    raise ValueError(
        f"{entry[:80]!r} is not a CIDR, a host name such as pypi.org, or a wildcard such as *.example.com. "
        "Give a name in ASCII, with no scheme, port or path."
    )


def is_host_name(text: str) -> bool:
    return len(text) <= MAX_NAME_CHARS and bool(HOST_NAME.fullmatch(text))


def from_entries(entries: Iterable[str]) -> Egress:
    """Return the value that has these entries, sorted. None is False, and `*` alone is True."""
    unique = tuple(sorted(set(entries)))
    return True if unique == (ANYWHERE,) else unique or False


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern covers the name or wildcard. `*.a.org` covers all below a.org, but not it."""
    return any(name == each or (each.startswith("*.") and name.endswith(each[1:])) for each in patterns)


def is_within(network: str, cidrs: Iterable[str]) -> bool:
    """Return whether the CIDRs together have every address of that CIDR, or that address."""
    inner: Any = ip_network(network)
    outer: list[Any] = [each for each in map(ip_network, cidrs) if each.version == inner.version]
    return any(inner.subnet_of(each) for each in collapse_addresses(outer))


def is_public(network: str) -> bool:
    return _public_parts(network) == [str(ip_network(network))]


def find_beyond(allowed: Egress, limit: Egress) -> list[str]:
    """Return the entries of `allowed` that would open something that `limit` does not."""
    outer = parse(limit)

    def is_covered(entry: str) -> bool:
        if entry.startswith(EXCEPT):
            return True
        return outer.reaches(entry) if "/" in entry else outer.is_open or matches(entry, outer.names)

    return [entry for entry in entries_of(allowed) if not is_covered(entry)]


def intersect(allowed: Egress, limit: Egress) -> Egress:
    """Return the entries of either value that the other covers too, with the exceptions of both."""
    beyond = set(find_beyond(allowed, limit))
    kept = {entry for entry in entries_of(allowed) if entry not in beyond}
    if beyond:
        kept |= set(entries_of(limit)) - set(find_beyond(limit, allowed))
    exceptions = {entry for entry in (*kept, *entries_of(limit)) if entry.startswith(EXCEPT)}
    return from_entries(kept | exceptions if parse(tuple(kept)).has_dns else kept - exceptions)


def subtract(network: str, cidrs: Iterable[str]) -> list[str]:
    """Return the CIDRs that together have the addresses of `network` that none of `cidrs` has."""
    parts: list[Any] = [ip_network(network)]
    for closed in map(ip_network, cidrs):
        for part in [each for each in parts if each.overlaps(closed)]:
            parts.remove(part)
            parts += [] if part.subnet_of(closed) else part.address_exclude(closed)
    return [str(part) for part in sorted(parts)]


def ip_blocks(allowed: Egress, cluster_networks: Iterable[str]) -> list[dict[str, Any]]:
    """Return the NetworkPolicy ipBlocks that open the listed CIDRs, and then any for all public addresses.

    A CIDR may be private, but clouds' metadata addresses and `cluster_networks` are always left out.
    """
    rules, never = parse(allowed), (*METADATA, *cluster_networks)
    public = _blocks(EVERYWHERE, (*PRIVATE, *never, *rules.excluded)) if rules.is_open else []
    return _blocks(rules.networks, never) + public


def find_private(allowed: Egress) -> list[str]:
    """Return those of the `allowed` CIDRs that have any address that is not public."""
    return [cidr for cidr in parse(allowed).networks if not is_public(cidr)]


def without_private(allowed: Egress) -> Egress:
    """Return `allowed` with each CIDR cut down to its public addresses."""
    if not isinstance(allowed, tuple):
        return allowed
    networks = parse(allowed).networks
    return tuple(part for each in allowed for part in (_public_parts(each) if each in networks else [each]))


def entries_of(allowed: Egress) -> tuple[str, ...]:
    """Return the value as a list, in which True is `*`."""
    return ((ANYWHERE,) if allowed else ()) if isinstance(allowed, bool) else tuple(allowed)


def _blocks(cidrs: Iterable[str], closed: Iterable[str]) -> list[dict[str, Any]]:
    """Return an ipBlock for each of the CIDRs that is not wholly `closed`."""
    denied: list[Any] = [ip_network(cidr) for cidr in closed]
    result = []
    for network in map(ip_network, cidrs):
        overlaps = [each for each in denied if each.version == network.version and each.overlaps(network)]
        if not any(each.supernet_of(network) for each in overlaps):
            exceptions = {"except": [str(each) for each in overlaps]} if overlaps else {}
            result.append({"cidr": str(network), **exceptions})
    return result


def _public_parts(cidr: str) -> list[str]:
    """Return the CIDRs that together have just the public addresses of this one."""
    network: Any = ip_network(cidr)
    public = [each for each in map(ip_network, EVERYWHERE) if each.overlaps(network)]
    overlaps = (max(network, each, key=lambda one: one.prefixlen) for each in public)
    return [part for each in overlaps for part in subtract(str(each), PRIVATE)]
