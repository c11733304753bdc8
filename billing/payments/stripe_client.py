"""Every call to Stripe. Import this lazily, so that only a process that needs the SDK loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import stripe
from django.conf import settings

from billing.payments.models import Charge
from kimo.core.db.connections import release_connection
from kimo.core.errors import Invalid, InvalidTransition, Unavailable
from projects.models import Organization

TIMEOUT_S = 10

stripe.enable_telemetry = False


class StripeRejected(InvalidTransition):
    """Stripe rejected the request and did nothing. A retry will not help."""

    code = "payment_refused"


class NoSuchCustomer(StripeRejected):
    """The customer has been deleted, or was created with the keys of another account or mode."""


class AmountTooSmall(StripeRejected):
    """The amount is below Stripe's minimum for a charge."""


class StripeServerError(Unavailable):
    """Stripe returned a 5xx, and will return it again for the same idempotency key."""


class IntentStatus(NamedTuple):
    status: str
    error: str


class ConfirmedIntent(NamedTuple):
    invoice_id: str
    description: str
    payment_intent: str
    stripe_customer: str


class SavedCard(NamedTuple):
    payment_method: str
    card: dict[str, Any]


def parse_event(body: bytes, signature: str) -> dict[str, Any]:
    """Return a webhook's event. Raises Invalid if its signature is wrong, or over five minutes old."""
    assert settings.STRIPE
    try:
        return stripe.Webhook.construct_event(body, signature, settings.STRIPE["webhook_secret"]).to_dict()
    except (ValueError, TypeError, stripe.SignatureVerificationError):
        raise Invalid.field("Stripe-Signature", "It is missing, too old, or does not match.") from None


def create_customer(organization: Organization) -> str:
    """Create a Stripe customer for the organization, and return its id."""
    metadata = {"kimo_organization": organization.pk}
    with _call_stripe() as api:
        return api.customers.create({"name": organization.name, "metadata": metadata}).id


def create_setup_url(customer_id: str, success_url: str, cancel_url: str) -> str:
    """Create a Checkout session in which the customer can save a card, and return its URL."""
    session = {
        "mode": "setup",
        "customer": customer_id,
        "currency": settings.CURRENCY.lower(),
        "allowed_payment_method_types": ["card"],
        "success_url": success_url,
        "cancel_url": cancel_url,
    }
    with _call_stripe() as api:
        return api.checkout.sessions.create(session).url


def get_card(setup_intent_id: str, customer_id: str) -> SavedCard | None:
    """Return the card that a setup intent saved, or None if it failed or the customer lacks that card."""
    with _call_stripe() as api:
        intent = api.setup_intents.retrieve(setup_intent_id, {"expand": ["payment_method"]}).to_dict()
    method = intent.get("payment_method") or {}
    if intent["status"] != "succeeded" or method.get("customer") != customer_id:
        return None
    card = method.get("card") or {}
    summary = {name: card.get(name) for name in ("brand", "last4", "exp_month", "exp_year")}
    return SavedCard(method["id"], summary)


def detach_card(payment_method: str) -> None:
    with _call_stripe() as api:
        api.payment_methods.detach(payment_method)


def create_intent(charge: Charge, smallest_units: int) -> str:
    """Create an unconfirmed PaymentIntent for the charge, idempotently, and return its id."""
    intent = {
        "amount": smallest_units,
        "currency": charge.invoice.currency.lower(),
        "customer": charge.stripe_customer,
        "payment_method": charge.payment_method,
        "allowed_payment_method_types": ["card"],
        "description": str(charge.invoice),
        "metadata": {"kimo_invoice": charge.invoice_id, "kimo_charge": charge.pk},
    }
    with _call_stripe() as api:
        key = f"{charge.pk}-create-{charge.round}"
        return api.payment_intents.create(intent, {"idempotency_key": key}).id


def confirm_intent(charge: Charge) -> None:
    """Ask Stripe to take the money for the charge's PaymentIntent, without the cardholder present."""
    with _call_stripe() as api:
        key = f"{charge.pk}-confirm-{charge.round}"
        api.payment_intents.confirm(charge.payment_intent, {"off_session": True}, {"idempotency_key": key})


def cancel_intent(charge: Charge) -> None:
    with _call_stripe() as api:
        api.payment_intents.cancel(charge.payment_intent)


def get_intent(charge: Charge) -> IntentStatus:
    """Fetch the status of the charge's PaymentIntent, with the message of its last error if it has one."""
    with _call_stripe() as api:
        intent = api.payment_intents.retrieve(charge.payment_intent).to_dict()
    return IntentStatus(intent["status"], (intent.get("last_payment_error") or {}).get("message") or "")


def list_confirmed_intents(since: datetime) -> list[ConfirmedIntent]:
    """Return the PaymentIntents that Kimo has created since this time and confirmed, newest first."""
    with _call_stripe() as api:
        found = api.payment_intents.list({"created": {"gte": int(since.timestamp())}, "limit": 100})
        return [
            ConfirmedIntent(invoice_id, intent["description"], intent["id"], intent["customer"])
            for intent in (each.to_dict() for each in found.auto_paging_iter())
            if (invoice_id := intent["metadata"].get("kimo_invoice"))
            and intent["status"] != "requires_confirmation"
        ]


@contextmanager
def _call_stripe() -> Iterator[Any]:
    """Release the database connection, yield Stripe's API, and raise its errors as Kimo's own.

    Raises StripeRejected or Unavailable. Tenants see these, so Stripe's message that quotes a key is dropped.
    """
    assert settings.STRIPE
    release_connection()
    try:
        yield _get_client(settings.STRIPE["key"], settings.STRIPE["url"]).v1
    except (stripe.CardError, stripe.InvalidRequestError) as error:
        message = f"Stripe refused: {error.user_message}"
        if (error.code, getattr(error, "param", None)) == ("resource_missing", "customer"):
            raise NoSuchCustomer(message) from None
        if error.code == "amount_too_small":
            raise AmountTooSmall(message) from None
        raise StripeRejected(message) from None
    except (stripe.AuthenticationError, stripe.PermissionError):
        raise Unavailable("Stripe does not accept KIMO_STRIPE_KEY for this.") from None
    except stripe.StripeError as error:
        if (error.http_status or 0) >= 500:
            raise StripeServerError(f"Stripe answered {error.http_status}.") from None
        raise Unavailable("Stripe cannot be reached, or is busy.") from None


@cache
def _get_client(key: str, url: str) -> stripe.StripeClient:
    http = stripe.RequestsClient(timeout=TIMEOUT_S)
    return stripe.StripeClient(key, base_addresses={"api": url}, http_client=http, max_network_retries=0)
