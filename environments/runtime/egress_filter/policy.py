"""Decides which names one pod may use, and at which of their addresses."""

from functools import cached_property
from ipaddress import ip_address

from msgspec import Struct

from environments.runtime import egress
from environments.runtime.egress import Egress, EgressRules
from environments.runtime.egress_filter.refusals import RefusalReason, Refused
from kimo.core.networks import METADATA

# No name leads to these, whoever vouches for it. ::/64 has loopback and the forms that wrap an IPv4 address.
NEVER = ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/64", "ff00::/8", *METADATA)
MAX_ADDRESSES = 16


class FilterPolicy(Struct, frozen=True, dict=True):
    owner_id: str
    egress: Egress
    private_names: tuple[str, ...] = ()
    """The names and wildcards that the operator allows to have private addresses."""
    closed_networks: tuple[str, ...] = ()
    """The addresses of the filter's own machine, and of its cluster."""
    indexes: tuple[str, ...] = ()
    """The hosts of the machine's package indexes that the pod may use, even at a closed address."""

    @cached_property
    def rules(self) -> EgressRules:
        return egress.parse(self.egress)

    def lists(self, name: str) -> bool:
        """Return whether the pod's egress has that host name, or a wildcard for it."""
        return egress.is_host_name(name) and egress.matches(name, (*self.rules.names, *self.indexes))

    def check_name(self, name: str) -> None:
        """Raise Refused unless the pod may connect to that name."""
        if not (self.lists(name) or (self.rules.is_open and egress.is_host_name(name))):
            raise Refused(RefusalReason.NOT_ALLOWED, name)

    def choose_addresses(self, name: str, addresses: list[str]) -> list[str]:
        """Return those of a name's addresses that the pod may reach. Raises Refused if all are closed."""
        reasons = {address: self._find_objection(name, address) for address in addresses[:MAX_ADDRESSES]}
        usable = [address for address, reason in reasons.items() if not reason]
        if not usable and (reason := next(iter(reasons.values()), None)):
            raise Refused(reason, name)
        return usable

    def _find_objection(self, name: str, text: str) -> RefusalReason | None:
        """Return why the name does not open that address, or None if it does."""
        address, rules = str(ip_address(text)), self.rules
        if egress.is_within(address, NEVER if name in self.indexes else (*NEVER, *self.closed_networks)):
            return RefusalReason.PRIVATE_ADDRESS
        if egress.is_within(address, rules.networks):
            return None
        if egress.is_within(address, rules.excluded):
            return RefusalReason.EXCLUDED_ADDRESS
        is_vouched_for = self.lists(name) and egress.matches(name, (*self.private_names, *self.indexes))
        return None if is_vouched_for or egress.is_public(address) else RefusalReason.PRIVATE_ADDRESS
