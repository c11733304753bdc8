import select
from typing import Any

from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """Return a pooled connection, first replacing the whole pool's if the server has closed this one.

        The pool's own health check costs a round trip, and pauses longer after each dead connection. Django
        documents neither this method nor `pool`, so tests/kimo/test_private_apis.py pins them.
        """
        connection, pool = super().get_new_connection(conn_params), self.pool
        if pool and _was_closed_by_server(connection):
            connection.close()
            pool.putconn(connection)
            pool.drain()
            return super().get_new_connection(conn_params)
        return connection

    def chunked_cursor(self) -> Any:
        """Return the cursor for `QuerySet.iterator()`, which is server-side only within a transaction.

        Outside one, PgBouncer in transaction mode would send each fetch to any server connection. Django does
        not document this method, so tests/kimo/test_pgbouncer.py pins it.
        """
        return super().chunked_cursor() if self.in_atomic_block else self.cursor()


def _was_closed_by_server(connection: Any) -> bool:
    """Return whether the idle connection is readable, which means that the server has closed it."""
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(0))
