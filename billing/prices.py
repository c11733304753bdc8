"""What a unit of each meter costs, and from when. A price that has started is never changed."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from decimal import Decimal

from django.conf import settings
from django.utils import timezone

from billing import meters, months
from billing.models import Price
from billing.tiers import Tier
from kimo.core import money
from kimo.core.errors import Invalid, InvalidTransition

EXAMPLES = "example"
EXAMPLE_CPU_S, EXAMPLE_GIB_S = Decimal("0.000012"), Decimal("0.000004")
EXAMPLE_STORAGE = {meters.PAUSED: "0.20", meters.SNAPSHOT: "0.05", meters.VOLUME: "0.10"}
# A start this little in the past means now: it takes time to fill in a form.
JUST_NOW = timedelta(minutes=5)


def set_price(meter: str, unit_price: Decimal, starts_at: datetime | None = None, *, actor: str) -> Price:
    """It replaces one that was to start at the same instant."""
    now = timezone.now()
    if starts_at and starts_at < now - JUST_NOW:
        raise Invalid.field("starts_at", "That time has passed, and a price cannot change the past.")
    terms = {"unit_price": unit_price, "set_by": actor}
    return Price.objects.update_or_create(terms, meter=meter, starts_at=max(starts_at or now, now))[0]


def withdraw(price: Price) -> None:
    if not Price.objects.filter(pk=price.pk, starts_at__gt=timezone.now()).delete()[0]:
        raise InvalidTransition("This price has started, so it stays on record. Set a new one.")


def add_examples() -> None:
    """For each meter that has never had a price."""
    examples = {meter: Decimal(price) for meter, price in EXAMPLE_STORAGE.items()}
    for number, tier in enumerate(map(Tier._make, settings.TIERS), 1):
        price = Decimal(str(tier.cpu)) * EXAMPLE_CPU_S + tier.memory_mib * EXAMPLE_GIB_S / 1024
        examples |= {
            meters.compute(number, kind): round(price, money.PLACES) for kind in meters.COMPUTE_KINDS
        }
    for meter in examples.keys() - set(Price.objects.values_list("meter", flat=True)):
        set_price(meter, examples[meter], actor=EXAMPLES)


class Tariff:
    """The prices of some meters, through time. Before its first, a meter is free."""

    def __init__(self, names: Collection[str]) -> None:
        self._prices: dict[str, list[Price]] = defaultdict(list)
        for price in Price.objects.filter(meter__in=names).order_by("starts_at"):
            self._prices[price.meter].append(price)

    def split(
        self, meter: str, start: datetime, end: datetime, also_at: datetime | None
    ) -> Iterator[tuple[datetime, datetime, Decimal]]:
        """Into parts that each lie in one month and have one price."""
        while start < end:
            past = [price.unit_price for price in self._prices[meter] if price.starts_at <= start]
            cuts = [end, months.end_of(start), also_at, *(price.starts_at for price in self._prices[meter])]
            stop = min(cut for cut in cuts if cut and cut > start)
            yield start, stop, past[-1] if past else Decimal(0)
            start = stop
