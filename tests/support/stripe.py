"""A local server that answers as Stripe's API reference says, for the calls that Kimo makes."""

import hmac
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from stripe import params

from kimo.core.db.ids import random_label

KEY, WEBHOOK_SECRET = "sk_test_local", "whsec_local"
VALID_CARD, DECLINED_CARD, NEEDS_APPROVAL_CARD, SLOW_CARD = "4242", "0341", "3184", "0077"
MIN_AMOUNT = 50
# These are the SDK's own lists of the parameters that each call accepts.
ACCEPTED_PARAMETERS = {
    "customers": params.CustomerCreateParams,
    "checkout/sessions": params.checkout.SessionCreateParams,
    "payment_intents": params.PaymentIntentCreateParams,
    "list": params.PaymentIntentListParams,
    "confirm": params.PaymentIntentConfirmParams,
}


def error(status, kind, message, **more):
    return status, {"error": {"type": kind, "message": message, **more}}


class Stripe(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.settings = {"key": KEY, "webhook_secret": WEBHOOK_SECRET, "url": self.url}
        self.objects, self.replies, self.events, self.collected = {}, {}, [], []
        self.faults, self.lock = {}, threading.Lock()
        """Maps a path's last segment to a fault that happens once.

        "error" is a 500 before the work, "late error" is a 500 after it, and "hang up" sends no response.
        """

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown(), self.server_close()

    def enter_card(self, page_url, last4):
        """Save a card as a customer does on the hosted page, and return the resulting event."""
        session = self.objects[page_url.rpartition("/")[2]]
        card = {"brand": "visa", "last4": last4, "exp_month": 12, "exp_year": 2040}
        method = self._make("pm", "payment_method", type="card", card=card, customer=session["customer"])
        intent = self._make("seti", "setup_intent", status="succeeded", payment_method=method["id"])
        session |= {"status": "complete", "setup_intent": intent["id"]}
        return self._emit("checkout.session.completed", session)

    def settle(self, intent_id):
        intent = self.objects[intent_id]
        intent["status"] = "succeeded"
        self.collected.append((intent["amount"], intent["currency"]))
        return self._emit("payment_intent.succeeded", intent)

    def deliver(self, api, event, secret=WEBHOOK_SECRET, age_s=0):
        body, at = json.dumps(event, indent=2), int(time.time()) - age_s
        signature = hmac.digest(secret.encode(), f"{at}.{body}".encode(), "sha256").hex()
        headers = {"Stripe-Signature": f"t={at},v1={signature}", "Authorization": ""}
        return api.post("stripe/webhook", content=body, headers=headers)

    def answer(self, method, path, form, key):
        if key in self.replies:
            asked, reply = self.replies[key]
            return reply if asked == (path, form) else error(400, "idempotency_error", "Other parameters.")
        if self.faults.get(last := path.rpartition("/")[2]) == "error":
            del self.faults[last]
            reply = error(500, "api_error", "Something went wrong.")
        elif (
            accepted := ACCEPTED_PARAMETERS.get(
                "list" if method == "GET" and "/" not in path else path, ACCEPTED_PARAMETERS.get(last)
            )
        ) and (unknown := {name.partition("[")[0] for name in form} - accepted.__annotations__.keys()):
            return error(400, "invalid_request_error", f"Received unknown parameter: {unknown}")
        else:
            reply = json.loads(json.dumps(self._perform(method, path.split("/"), form)))
        if self.faults.get(last) == "late error":
            del self.faults[last]
            reply = error(500, "api_error", "Something went wrong.")
        if key:
            self.replies[key] = (path, form), reply
        return reply

    def _perform(self, method, path, form):
        match method, path:
            case "POST", ["customers"]:
                return 200, self._make("cus", "customer", name=form["name"])
            case "POST", _ if "customer" in form and form["customer"] not in self.objects:
                return error(
                    400,
                    "invalid_request_error",
                    "No such customer",
                    code="resource_missing",
                    param="customer",
                )
            case "POST", ["payment_intents"] if not self.objects[form["payment_method"]]["customer"]:
                return error(
                    400, "invalid_request_error", "The PaymentMethod was detached from its Customer."
                )
            case "POST", ["checkout", "sessions"]:
                session = self._make("cs", "checkout.session", status="open", setup_intent=None, **form)
                return 200, session | {"url": f"{self.url}/pay/{session['id']}"}
            case "POST", ["payment_intents"] if int(form["amount"]) < MIN_AMOUNT:
                return error(
                    400, "invalid_request_error", "Amount must be at least $0.50 usd", code="amount_too_small"
                )
            case "POST", ["payment_intents"]:
                metadata = {name[9:-1]: form[name] for name in form if name.startswith("metadata[")}
                fields = form | {
                    "amount": int(form["amount"]),
                    "last_payment_error": None,
                    "metadata": metadata,
                }
                return 200, self._make("pi", "payment_intent", status="requires_confirmation", **fields)
            case "GET", ["payment_intents"]:
                return 200, self._list_intents(form)
            case _, [_, unknown, *_] if unknown not in self.objects:
                return error(
                    404, "invalid_request_error", f"No such object: {unknown}", code="resource_missing"
                )
            case "POST", ["payment_intents", intent, "confirm"]:
                return self._confirm(self.objects[intent], form)
            case "POST", ["payment_intents", intent, "cancel"] if (
                self.objects[intent]["status"] != "succeeded"
            ):
                self.objects[intent]["status"] = "canceled"
                return 200, self.objects[intent]
            case "POST", ["payment_methods", card, "detach"]:
                self.objects[card]["customer"] = None
                return 200, self._emit("payment_method.detached", self.objects[card])["data"]["object"]
            case "GET", [_, object_id]:
                found = self.objects[object_id]
                return 200, found | {name: self.objects[found[name]] for name in form.values()}
        return error(400, "invalid_request_error", "That cannot be done.")

    def _list_intents(self, form):
        """Return a page of payment intents, newest first, with one intent to a page."""
        ids = [
            each["id"]
            for each in reversed(self.objects.values())
            if each["object"] == "payment_intent" and each["created"] >= int(form["created[gte]"])
        ]
        ids = ids[ids.index(form["starting_after"]) + 1 :] if "starting_after" in form else ids
        page = [self.objects[each] for each in ids[:1]]
        return {"object": "list", "url": "/v1/payment_intents", "data": page, "has_more": len(ids) > 1}

    def _confirm(self, intent, form):
        if intent["status"] != "requires_confirmation":
            return error(
                400,
                "invalid_request_error",
                f"It has a status of {intent['status']}.",
                code="payment_intent_unexpected_state",
            )
        card = self.objects[intent["payment_method"]]
        if card["customer"] != intent["customer"]:
            return error(400, "invalid_request_error", "The PaymentMethod was detached from its Customer.")
        code = {DECLINED_CARD: "card_declined", NEEDS_APPROVAL_CARD: "authentication_required"}.get(
            card["card"]["last4"]
        )
        if code == "authentication_required" and form.get("off_session") != "true":
            intent["status"] = "requires_action"
        elif code:
            problem = {"type": "card_error", "code": code, "message": f"Your card was declined ({code})."}
            intent |= {
                "status": "requires_payment_method",
                "payment_method": None,
                "last_payment_error": problem,
            }
            self._emit("payment_intent.payment_failed", intent)
            return 402, {"error": problem | {"payment_intent": intent}}
        elif card["card"]["last4"] == SLOW_CARD:
            intent["status"] = "processing"
            self._emit("payment_intent.processing", intent)
        else:
            self.settle(intent["id"])
        return 200, intent

    def _make(self, prefix, kind, **fields):
        made = {"id": f"{prefix}_{random_label(14)}", "object": kind, "created": int(time.time()), **fields}
        self.objects[made["id"]] = made
        return made

    def _emit(self, kind, subject):
        self.events.append(self._make("evt", "event", type=kind, data={"object": dict(subject)}))
        return self.events[-1]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url, stripe = urlsplit(self.path), self.server
        form = dict(
            parse_qsl(url.query or self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        )
        with stripe.lock:
            if self.headers["Authorization"] != f"Bearer {KEY}":
                status, body = error(
                    401, "invalid_request_error", f"Invalid API Key: {self.headers['Authorization']}"
                )
            else:
                key = self.headers["Idempotency-Key"]
                status, body = stripe.answer(self.command, url.path.removeprefix("/v1/"), form, key)
            if stripe.faults.get(last := url.path.rpartition("/")[2]) == "hang up":
                del stripe.faults[last]
                return
        self.send_response(status), self.end_headers(), self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
