import pytest

from tests.support.api import Api
from tests.support.asgi import AsgiTransport
from tests.support.console_samples import samples  # noqa: F401 (it is a fixture)
from tests.support.stripe import Stripe
from tests.support.tenant import Tenant


@pytest.fixture
def tenant_of(staff, runtime, settings):
    """Yield a factory of `Tenant`s from API clients. No worker runs, so nothing is built or sent."""
    with AsgiTransport() as transport, Stripe() as stripe:
        settings.STRIPE = stripe.settings
        yield lambda api: Tenant(Api(api.origin, api.key, transport), staff, runtime, stripe)
