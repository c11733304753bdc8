import pytest

from tests.support.api import Api
from tests.support.asgi import AsgiTransport
from tests.support.stripe import Stripe
from tests.support.tenant import Tenant


@pytest.fixture
def tenant_of(staff, runtime, settings):
    """Makes a `Tenant` of a key. No worker runs, so nothing is built, delivered or mailed."""
    with AsgiTransport() as transport, Stripe() as stripe:
        settings.STRIPE = stripe.settings
        yield lambda api: Tenant(Api(api.origin, api.key, transport), staff, runtime, stripe)
