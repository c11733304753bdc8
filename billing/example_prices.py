"""The prices that a new installation starts with."""

from decimal import Decimal

from django.conf import settings

from billing import meters
from billing.lifecycle import set_price
from billing.models import Price
from billing.tiers import Tier
from kimo.core import money

CPU_SECOND_PRICE, GIB_SECOND_PRICE = Decimal("0.000012"), Decimal("0.000004")
STORAGE_PRICES = {meters.PAUSED: "0.20", meters.SNAPSHOT: "0.05", meters.VOLUME: "0.10"}


def add_example_prices() -> None:
    """Set an example price for each meter that has never had a price."""
    examples = {meter: Decimal(price) for meter, price in STORAGE_PRICES.items()}
    for number, tier in enumerate(map(Tier._make, settings.TIERS), 1):
        price = Decimal(str(tier.cpu)) * CPU_SECOND_PRICE + tier.memory_mib * GIB_SECOND_PRICE / 1024
        for kind in meters.COMPUTE_KINDS:
            examples[meters.get_compute_meter(number, kind)] = round(price, money.PLACES)
    for meter in examples.keys() - set(Price.objects.values_list("meter", flat=True)):
        set_price(meter, examples[meter], actor="example")
