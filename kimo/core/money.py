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


def decimal_places(currency: str) -> int:
    """Return the number of decimal places in the currency's smallest unit."""
    return 0 if currency in WHOLE_UNITS else 2


def round_to_currency(amount: Decimal) -> Decimal:
    """Round the amount, half up, to the smallest unit of the installation's currency."""
    return amount.quantize(Decimal(1).scaleb(-decimal_places(settings.CURRENCY)), ROUND_HALF_UP, EXACT)


def format_decimal(number: Decimal) -> str:
    """Format the number with no exponent and no trailing zeros, cut off at 18 decimal places."""
    return f"{number.quantize(FINEST, ROUND_DOWN, EXACT).normalize(EXACT):f}"


def format_amount(amount: Decimal) -> str:
    """Format the amount with the currency's decimal places, and with more if rounding would change it."""
    return f"{round_to_currency(amount):f}" if round_to_currency(amount) == amount else format_decimal(amount)


def format_with_currency(amount: Decimal) -> str:
    """Format the amount for people, as in "1.50 USD". One below 1 keeps three significant digits."""
    short = round_to_currency(amount) if abs(amount) >= 1 else Context(prec=3).plus(amount)
    return f"{format_amount(short)} {settings.CURRENCY}"
