"""Money is a Decimal inside Kimo, and a decimal string outside it."""

from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal

from django.conf import settings

# The precision of the amounts that people enter, such as prices and caps.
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
    """Return the number of decimal places in the currency's smallest unit."""
    return 0 if currency in WHOLE_UNITS else 2


def rounded(amount: Decimal) -> Decimal:
    """Round the amount, half up, to the smallest unit of the installation's currency."""
    return amount.quantize(Decimal(1).scaleb(-places(settings.CURRENCY)), ROUND_HALF_UP, EXACT)


def plain(number: Decimal) -> str:
    """Format the number with no exponent and no trailing zeros, cut off at 18 decimal places."""
    return f"{number.quantize(FINEST, ROUND_DOWN, EXACT).normalize(EXACT):f}"


def written(amount: Decimal) -> str:
    """Format the amount with the currency's decimal places, and with more if rounding would change it."""
    return f"{rounded(amount):f}" if rounded(amount) == amount else plain(amount)


def shown(amount: Decimal) -> str:
    """Format the amount for people, as in "1.50 USD". One below 1 keeps three significant digits."""
    short = rounded(amount) if abs(amount) >= 1 else Context(prec=3).plus(amount)
    return f"{written(short)} {settings.CURRENCY}"
