import threading

from django.db import connection

from environments.workloads import logins
from kimo.core.db.connections import connection_scope
from tests.support.waiting import run_concurrently


def test_a_login_link_is_redeemed_once_under_concurrent_use(api):
    environment = api.environment()
    token, all_have_read = environment.do("login")["url"].partition("token=")[2], threading.Barrier(4)

    def pause_before_deleting(execute, sql, *rest):
        if sql.startswith("DELETE"):
            all_have_read.wait(30)
        return execute(sql, *rest)

    def redeem():
        with connection_scope(), connection.execute_wrapper(pause_before_deleting):
            return logins.redeem(environment.id, token)

    assert [each.login.key_id for each in run_concurrently(*[redeem] * 4) if each] == [api.key_id]
