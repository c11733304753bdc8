"""The reconciler of charges. It acts on what Stripe reports, so it can run twice, late or after a crash."""

from contextlib import suppress

from billing import lifecycle as invoices
from billing.payments import lifecycle, stripe_client
from billing.payments.models import Charge, Customer
from kimo.core import money
from kimo.core.errors import KimoError

ACTOR = "stripe"


def reconcile(charge_id: str, actor: str) -> None:
    collect_charge(Charge.objects.select_related("invoice").get(pk=charge_id))


def collect_charge(charge: Charge) -> None:
    """Create and confirm a pending charge's PaymentIntent, and record the outcome or the error.

    Once there is an intent, only its status ends the charge: failing on an error could let a second begin.
    """
    try:
        lifecycle.require_stripe()
        if charge.payment_intent or _create_intent(charge):
            _advance_intent(charge)
    except KimoError as error:
        if isinstance(error, stripe_client.StripeRejected) and not charge.payment_intent:
            _record_failure(
                charge, error.message, is_too_small=isinstance(error, stripe_client.AmountTooSmall)
            )
        else:
            key_version = (
                charge.round + 1 if isinstance(error, stripe_client.StripeServerError) else charge.round
            )
            charge.update_if_current(reason=error.message.rstrip("."), round=key_version)


def _create_intent(charge: Charge) -> bool:
    """Create a PaymentIntent and store its id. Returns False if the charge has changed meanwhile."""
    smallest_units = int(charge.invoice.total.scaleb(money.decimal_places(charge.invoice.currency)))
    intent_id = stripe_client.create_intent(charge, smallest_units)
    return charge.update_if_current(payment_intent=intent_id, reason="Sent to Stripe")


def _advance_intent(charge: Charge) -> None:
    """Confirm the charge's intent, cancel it if it cannot complete unattended, and record its status."""
    intent, failure = stripe_client.get_intent(charge), ""
    if intent.status == "requires_confirmation":
        try:
            stripe_client.confirm_intent(charge)
        except (
            stripe_client.StripeRejected
        ) as error:  # It may also mean that another process has confirmed it.
            failure = error.message
        intent = stripe_client.get_intent(charge)
    if intent.status == "requires_action" or (failure and intent.status == "requires_confirmation"):
        with suppress(stripe_client.StripeRejected):
            stripe_client.cancel_intent(charge)  # The intent must not take money after the charge has failed.
        failure = failure or "The bank requires the cardholder's approval. Save the card again"
        intent = stripe_client.get_intent(charge)
    if intent.status == "succeeded":
        _record_success(charge)
    elif intent.status in ("requires_payment_method", "canceled"):
        _record_failure(charge, intent.error or failure or "It was cancelled at Stripe")
    else:
        charge.update_if_current(reason=f"Stripe says: {intent.status}")


def _record_success(charge: Charge) -> None:
    """Mark the charge as succeeded and its invoice as paid, in one transaction."""
    with invoices.lock_invoice(charge.invoice):
        if charge.transition_to(Charge.succeed, reason="The card has been charged", actor=ACTOR):
            invoices.pay_invoice(charge.invoice, reason=f"Paid by card, {charge.payment_intent}", actor=ACTOR)


def _record_failure(charge: Charge, reason: str, *, is_too_small: bool = False) -> None:
    """Fail the charge. Then try a card that has been saved meanwhile, or else mark the invoice past due.

    An invoice that `is_too_small` for Stripe cannot be paid by card, so it waits for staff with no deadline.
    """
    with invoices.lock_invoice(invoice := charge.invoice) as organization:
        if not charge.transition_to(Charge.fail, reason=reason.rstrip("."), actor=ACTOR):
            return
        customer = Customer.objects.filter(organization=organization)
        if is_too_small:
            invoice.update_if_current(due_at=None)
        elif customer.exclude(payment_method__in=["", charge.payment_method]).exists():
            lifecycle.charge_if_possible(invoice, actor=ACTOR)
        else:
            invoices.mark_past_due(invoice, reason=f"Its charge failed. {charge.reason}", actor=ACTOR)
