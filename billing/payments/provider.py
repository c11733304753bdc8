"""Every call to Stripe. It is imported late, so that only a process that makes one carries the SDK."""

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


class Refused(InvalidTransition):
    """Stripe has done nothing, and asking again will not help."""

    code = "payment_refused"


class NoSuchCustomer(Refused):
    """It has been deleted, or was made with the keys of another account or mode."""


class TooSmall(Refused):
    pass


class Faltered(Unavailable):
    """Stripe answered with an error of its own, and will give the same for that idempotency key."""


class Intent(NamedTuple):
    status: str
    problem: str


class Attempt(NamedTuple):
    invoice_id: str
    description: str
    payment_intent: str
    stripe_customer: str


class SavedCard(NamedTuple):
    payment_method: str
    card: dict[str, Any]


def read_event(body: bytes, signature: str) -> dict[str, Any]:
    """One that was signed more than five minutes ago is refused, too."""
    assert settings.STRIPE
    try:
        return stripe.Webhook.construct_event(body, signature, settings.STRIPE["webhook_secret"]).to_dict()
    except (ValueError, TypeError, stripe.SignatureVerificationError):
        raise Invalid.field("Stripe-Signature", "It is missing, too old, or not that of this body.") from None


def create_customer(organization: Organization) -> str:
    with _calling() as api:
        return api.customers.create(
            {"name": organization.name, "metadata": {"kimo_organization": organization.pk}}
        ).id


def card_page(customer_id: str, success_url: str, cancel_url: str) -> str:
    with _calling() as api:
        session = api.checkout.sessions.create(
            {
                "mode": "setup",
                "customer": customer_id,
                "currency": settings.CURRENCY.lower(),
                "allowed_payment_method_types": ["card"],
                "success_url": success_url,
                "cancel_url": cancel_url,
            }
        )
    return session.url


def saved_card(setup_intent_id: str, customer_id: str) -> SavedCard | None:
    """None if it has been removed since."""
    with _calling() as api:
        intent = api.setup_intents.retrieve(setup_intent_id, {"expand": ["payment_method"]}).to_dict()
    method = intent.get("payment_method") or {}
    if intent["status"] != "succeeded" or method.get("customer") != customer_id:
        return None
    card = method.get("card") or {}
    return SavedCard(
        method["id"], {name: card.get(name) for name in ("brand", "last4", "exp_month", "exp_year")}
    )


def detach(payment_method: str) -> None:
    with _calling() as api:
        api.payment_methods.detach(payment_method)


def create_intent(charge: Charge, smallest_units: int) -> str:
    invoice = charge.invoice
    with _calling() as api:
        intent = api.payment_intents.create(
            {
                "amount": smallest_units,
                "currency": invoice.currency.lower(),
                "customer": charge.stripe_customer,
                "payment_method": charge.payment_method,
                "allowed_payment_method_types": ["card"],
                "description": str(invoice),
                "metadata": {"kimo_invoice": invoice.pk, "kimo_charge": charge.pk},
            },
            {"idempotency_key": f"{charge.pk}-create-{charge.round}"},
        )
    return intent.id


def confirm(charge: Charge) -> None:
    with _calling() as api:
        key = f"{charge.pk}-confirm-{charge.round}"
        api.payment_intents.confirm(charge.payment_intent, {"off_session": True}, {"idempotency_key": key})


def cancel(charge: Charge) -> None:
    with _calling() as api:
        api.payment_intents.cancel(charge.payment_intent)


def read_intent(charge: Charge) -> Intent:
    with _calling() as api:
        intent = api.payment_intents.retrieve(charge.payment_intent).to_dict()
    return Intent(intent["status"], (intent.get("last_payment_error") or {}).get("message") or "")


def attempts_since(moment: datetime) -> list[Attempt]:
    """The intents that Kimo has made and confirmed, newest first."""
    with _calling() as api:
        found = api.payment_intents.list({"created": {"gte": int(moment.timestamp())}, "limit": 100})
        return [
            Attempt(
                intent["metadata"]["kimo_invoice"], intent["description"], intent["id"], intent["customer"]
            )
            for intent in (each.to_dict() for each in found.auto_paging_iter())
            if "kimo_invoice" in intent["metadata"] and intent["status"] != "requires_confirmation"
        ]


@contextmanager
def _calling() -> Iterator[Any]:
    """Tenants read these errors, and Stripe's words on a wrong key quote part of it."""
    assert settings.STRIPE
    release_connection()
    try:
        yield _client(settings.STRIPE["key"], settings.STRIPE["url"]).v1
    except (stripe.CardError, stripe.InvalidRequestError) as error:
        is_missing = (error.code, getattr(error, "param", None)) == ("resource_missing", "customer")
        kind = NoSuchCustomer if is_missing else TooSmall if error.code == "amount_too_small" else Refused
        raise kind(f"Stripe refused: {error.user_message}") from None
    except (stripe.AuthenticationError, stripe.PermissionError):
        raise Unavailable("Stripe does not accept KIMO_STRIPE_KEY for this.") from None
    except stripe.StripeError as error:
        if (error.http_status or 0) >= 500:
            raise Faltered(f"Stripe answered {error.http_status}.") from None
        raise Unavailable("Stripe cannot be reached, or is busy.") from None


@cache
def _client(key: str, url: str) -> stripe.StripeClient:
    http = stripe.RequestsClient(timeout=TIMEOUT_S)
    return stripe.StripeClient(key, base_addresses={"api": url}, http_client=http, max_network_retries=0)
