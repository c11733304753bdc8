"""The filter that keeps the console's cookies from a pod's TCP port."""

import pytest

from environments.runtime.local.containers.helper.cookies import CookieMask

REQUEST = (
    b"GET / HTTP/1.1\r\nHost: localhost:%d\r\nCookie: a=1; kimo_session=abc123; kimo_csrf=DEF; b=2\r\n\r\n"
)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 17, 1000])
def test_only_kimos_cookies_are_masked_wherever_the_bytes_are_cut(size):
    def relay(data):
        mask = CookieMask(20000)
        return b"".join(mask.apply(data[at : at + size]) for at in range(0, len(data), size))

    direct, through_gateway = REQUEST % 20000 * 2, REQUEST % 8080
    assert relay(direct) == direct.replace(b"abc123", b"xxxxxx").replace(b"DEF", b"xxx")
    assert relay(through_gateway) == through_gateway
