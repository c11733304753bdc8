from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from billing import lifecycle
from billing.models import Price
from kimo.core.errors import Invalid, InvalidTransition

METER = "tier1.session_s"


def test_only_a_price_that_has_not_started_can_be_corrected(db):
    today = lifecycle.set_price(METER, Decimal(1), actor="ada")
    coming = lifecycle.set_price(METER, Decimal(20), timezone.now() + timedelta(days=30), actor="ada")
    lifecycle.correct_price(coming, unit_price=Decimal(2), actor="bob")
    with pytest.raises(InvalidTransition, match="has started"):
        lifecycle.correct_price(today, unit_price=Decimal(3), actor="bob")
    with pytest.raises(Invalid, match="negative"):
        lifecycle.correct_price(coming, unit_price=Decimal(-1), actor="bob")
    prices = Price.objects.filter(starts_at__gte=today.starts_at).order_by("starts_at")
    assert list(prices.values_list("starts_at", "unit_price", "set_by")) == [
        (today.starts_at, 1, "ada"),
        (coming.starts_at, 2, "bob"),
    ]
    lifecycle.withdraw_price(coming)
    with pytest.raises(InvalidTransition, match="withdrawn"):
        lifecycle.correct_price(coming, unit_price=Decimal(3), actor="bob")
