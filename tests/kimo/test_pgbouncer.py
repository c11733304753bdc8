"""Kimo works through a real PgBouncer in transaction mode."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from django.conf import settings

from kimo.core.child_processes import die_with_parent
from tests.support.needs import need
from tests.support.waiting import eventually, free_port

# Each transaction ends with a reset, so that whatever relies on the state of a session always fails.
CONFIG = """
[databases]
pooled = host=/proc/self/fd/{sockets} user=kimo
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_reset_query = DISCARD ALL
server_reset_query_always = 1
log_connections = 0
log_disconnections = 0
"""


@pytest.fixture
def pooled_url(django_db_modify_db_settings):
    """Return the URL at which PgBouncer serves a new, empty database."""
    need(program := shutil.which("pgbouncer"), "This test needs pgbouncer")
    with ExitStack() as stack:
        server = stack.enter_context(psycopg.connect(settings.HOME.database_url, autocommit=True))
        server.execute("CREATE DATABASE pooled")
        stack.callback(server.execute, "DROP DATABASE pooled WITH (FORCE)")
        # PgBouncer refuses to run as root. A descriptor lets the sockets' owner reach them in root's folder.
        sockets, port = os.open(settings.HOME.postgres_sockets, os.O_RDONLY), free_port()
        stack.callback(os.close, sockets)
        config = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
        config.write_text(CONFIG.format(sockets=sockets, port=port))
        config.chmod(0o644)
        options = {"user": os.fstat(sockets).st_uid, "preexec_fn": die_with_parent(signal.SIGKILL)}
        bouncer = stack.enter_context(subprocess.Popen([program, config], pass_fds=[sockets], **options))
        stack.callback(bouncer.kill)
        url = f"postgresql://kimo@127.0.0.1:{port}/pooled"
        eventually(lambda: psycopg.connect(url)).close()
        yield url


def test_kimo_migrates_serves_reseals_and_restores_through_pgbouncer(pooled_url, new_stack, tmp_path):
    stack = new_stack(tmp_path, KIMO_DATABASE_URL=pooled_url, KIMO_SECRET_KEY="o" * 50)
    with stack:
        session = stack.api.session(secret_env={"TOKEN": "hush"})
        assert session.output('echo "$TOKEN" | tee kept') == "hush\n"
        session.snapshot().becomes("ready")
        eventually(lambda: any(session.usage().values()))
        assert not stack.crashes()

    stack.environ |= {"KIMO_SECRET_KEY": "n" * 50, "KIMO_SECRET_KEY_FALLBACKS": "o" * 50}
    reseal = [sys.executable, "-m", "kimo", "manage", "reseal"]
    done = subprocess.run(reseal, env=stack.environ, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "now have the present one: 0." not in done.stdout

    stack.command = (*stack.command, "--restored")
    try:
        stack.start()
    finally:
        stack.stop()
    assert "The database has caught up" in stack.read_log()
