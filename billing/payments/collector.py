"""Takes a charge to its end. It reads what Stripe has, and so can run twice, late or after any crash."""

from contextlib import suppress

from billing import lifecycle as invoices
from billing.payments import lifecycle, provider
from billing.payments.models import Charge, Customer
from kimo.core import money
from kimo.core.errors import KimoError

ACTOR = "stripe"


def reconcile(charge_id: str, actor: str) -> None:
    collect(Charge.objects.select_related("invoice").get(pk=charge_id))


def collect(charge: Charge) -> None:
    """Once there is an intent, only its status ends the charge. Anything else could let a second begin."""
    try:
        lifecycle.require_stripe()
        if charge.payment_intent or _create_intent(charge):
            _follow_intent(charge)
    except KimoError as trouble:
        if isinstance(trouble, provider.Refused) and not charge.payment_intent:
            _fail(charge, trouble.message, is_too_small=isinstance(trouble, provider.TooSmall))
        else:
            has_faltered = isinstance(trouble, provider.Faltered)
            charge.update_if_current(reason=trouble.message.rstrip("."), round=charge.round + has_faltered)


def _create_intent(charge: Charge) -> bool:
    """False if the charge has been called off meanwhile. Then the intent is never confirmed."""
    smallest_units = int(charge.invoice.total.scaleb(money.places(charge.invoice.currency)))
    intent_id = provider.create_intent(charge, smallest_units)
    return charge.update_if_current(payment_intent=intent_id, reason="Stripe has been asked")


def _follow_intent(charge: Charge) -> None:
    intent, refusal = provider.read_intent(charge), ""
    if intent.status == "requires_confirmation":
        try:
            provider.confirm(charge)
        except provider.Refused as error:  # It may also mean that another process has confirmed it.
            refusal = error.message
        intent = provider.read_intent(charge)
    if intent.status == "requires_action" or (refusal and intent.status == "requires_confirmation"):
        with suppress(provider.Refused):
            provider.cancel(charge)  # So that it cannot take money after Kimo has given it up.
        refusal = refusal or "The bank wants its holder to approve it. Save the card again"
        intent = provider.read_intent(charge)
    if intent.status == "succeeded":
        _succeed(charge)
    elif intent.status in ("requires_payment_method", "canceled"):
        _fail(charge, intent.problem or refusal or "It was cancelled at Stripe")
    else:
        charge.update_if_current(reason=f"Stripe says: {intent.status}")


def _succeed(charge: Charge) -> None:
    with invoices.holding(charge.invoice):
        if charge.transition_to(Charge.succeed, reason="The card has been charged", actor=ACTOR):
            invoices.pay(charge.invoice, reason=f"Paid by card, {charge.payment_intent}", actor=ACTOR)


def _fail(charge: Charge, reason: str, *, is_too_small: bool = False) -> None:
    with invoices.holding(invoice := charge.invoice) as organization:
        if not charge.transition_to(Charge.fail, reason=reason.rstrip("."), actor=ACTOR):
            return
        cards = Customer.objects.filter(organization=organization)
        if is_too_small:  # Its customer cannot pay it, so it waits for staff and is never past due.
            invoice.update_if_current(due_at=None)
        elif cards.exclude(payment_method__in=["", charge.payment_method]).exists():
            lifecycle.charge_if_possible(invoice, actor=ACTOR)  # Another card has been saved meanwhile.
        else:
            invoices.lapse(invoice, reason=f"Its charge failed. {charge.reason}", actor=ACTOR)
