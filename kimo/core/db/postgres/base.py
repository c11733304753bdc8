import select
from typing import Any

from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """The pool's own health check costs a round trip, and pauses longer after each dead connection."""
        connection, pool = super().get_new_connection(conn_params), self.pool
        if pool and _was_closed_by_server(connection):
            connection.close()
            pool.putconn(connection)
            pool.drain()
            return super().get_new_connection(conn_params)
        return connection


def _was_closed_by_server(connection: Any) -> bool:
    """An idle connection has nothing else to read."""
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(0))
