"""Money is a Decimal inside Kimo, and a decimal string outside it."""

from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal

from django.conf import settings

# Of what people type: prices and caps.
DIGITS, PLACES = 24, 12
# Wide enough that no product of a quantity and a price is rounded.
EXACT = Context(prec=80)
FINEST = Decimal("1e-18")
# Stripe counts these in whole units, and most others in hundredths.
WHOLE_UNITS = {
    *("BIF", "CLP", "DJF", "GNF", "JPY", "KMF", "KRW", "MGA"),
    *("PYG", "RWF", "VND", "VUV", "XAF", "XOF", "XPF"),
}


def places(currency: str) -> int:
    return 0 if currency in WHOLE_UNITS else 2


def rounded(amount: Decimal) -> Decimal:
    """To the currency's smallest unit."""
    return amount.quantize(Decimal(1).scaleb(-places(settings.CURRENCY)), ROUND_HALF_UP, EXACT)


def plain(number: Decimal) -> str:
    """With no exponent, and no zeros at the end."""
    return f"{number.quantize(FINEST, ROUND_DOWN, EXACT).normalize(EXACT):f}"


def written(amount: Decimal) -> str:
    """With the currency's places, and more where it has them."""
    return f"{rounded(amount):f}" if rounded(amount) == amount else plain(amount)


def shown(amount: Decimal) -> str:
    """For a person, who needs only the first digits of what is less than a unit."""
    short = rounded(amount) if abs(amount) >= 1 else Context(prec=3).plus(amount)
    return f"{written(short)} {settings.CURRENCY}"
