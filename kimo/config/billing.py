"""The settings for meters, invoices and payments."""

import hmac

from kimo import config
from kimo.core.durations import parse_duration
from kimo.core.networks import host_and_port

# Stripe counts these in neither whole units nor plain hundredths.
UNSUPPORTED = {"BHD", "IQD", "ISK", "JOD", "KWD", "LYD", "OMR", "TND", "UGX"}
MIN_SILENCE_S = 20  # An idle meter reports a little more often than this.


def currency() -> str:
    def parse(value: str) -> str:
        if (code := config.require_match(r"[A-Z]{3}", value.upper())) in UNSUPPORTED:
            raise ValueError
        return code

    expected = f"a currency's code, such as EUR, and none of {', '.join(sorted(UNSUPPORTED))}"
    return config.parse_setting("KIMO_CURRENCY", "USD", parse, expected)


def meter_tokens() -> list[str]:
    """Return KIMO_METER_TOKEN, or else an HMAC of each secret key, new and old. Meters send the first."""
    if token := config.token("KIMO_METER_TOKEN"):
        return [token]
    keys = [config.secret_key(), *config.old_secret_keys()]
    return ["meter_" + hmac.digest(key.encode(), b"kimo.meter", "sha256").hex() for key in keys]


def payment_term_s() -> float:
    return config.seconds("KIMO_PAYMENT_TERM_S", "14d")


def charge_delay_s() -> float:
    """Return how long staff have to void an invoice before a card is charged: a day, or half a short term."""
    default = f"{min(86400, payment_term_s() / 2):f}"
    delay_s = config.parse_setting("KIMO_CHARGE_DELAY_S", default, parse_duration, 'a duration, such as "1d"')
    if not 0 <= delay_s < payment_term_s():
        raise config.BadSetting("KIMO_CHARGE_DELAY_S is not valid. It must be less than KIMO_PAYMENT_TERM_S.")
    return delay_s


def meter_interval_s() -> float:
    return config.seconds("KIMO_METER_INTERVAL_S", "2")


def meter_silence_s() -> float:
    if (seconds := config.seconds("KIMO_METER_SILENCE_S", "60")) < MIN_SILENCE_S:
        raise config.BadSetting(f"KIMO_METER_SILENCE_S is not valid. It must be {MIN_SILENCE_S} s or more.")
    return seconds


def meter_destination() -> str:
    """Return where a meter sends reports: KIMO_METER_URL, or else the web process's URL or socket."""
    if config.text("KIMO_METER_URL"):
        return config.url("KIMO_METER_URL", "", "https", "http")
    address = config.web_address()
    return address if isinstance(address, str) else "http://{}:{}".format(*address)


def kubelet_url() -> str:
    host = config.text("KIMO_NODE_IP", "127.0.0.1")
    return config.url("KIMO_KUBELET_URL", f"https://{host_and_port(host, 10250)}", "https")


def kubelet_ca_file() -> str:
    """Return the CA file that must have signed the kubelets' certificates, or "" if there is none."""
    path = config.text("KIMO_KUBELET_CA")
    return "" if path.lower() == "none" else path


def stripe() -> dict[str, str] | None:
    """Return Stripe's key, webhook secret and API URL, or None if Stripe is not configured."""
    key, secret = config.text("KIMO_STRIPE_KEY"), config.text("KIMO_STRIPE_WEBHOOK_SECRET")
    if bool(key) != bool(secret):
        raise config.BadSetting("Set both KIMO_STRIPE_KEY and KIMO_STRIPE_WEBHOOK_SECRET, or neither.")
    url = config.url("KIMO_STRIPE_URL", "https://api.stripe.com", "https", "http")
    return {"key": key, "webhook_secret": secret, "url": url} if key else None
