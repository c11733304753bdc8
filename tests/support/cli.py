"""Calls the `kimo` command in this process, against a server that runs on a thread."""

import json
import threading
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler, make_server

from click.testing import CliRunner

from kimo.cli import main


class QuietHandler(WSGIRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(application):
    with make_server("127.0.0.1", 0, application, handler_class=QuietHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Cli:
    def __init__(self, url=None, key=None, **variables):
        self.variables = {"KIMO_URL": url, "KIMO_API_KEY": key, **variables}

    def with_env(self, **variables):
        """Return a copy of this CLI with these environment variables changed."""
        return Cli(**self.variables | variables)

    def __call__(self, *words, code=0, stdin=None):
        runner = CliRunner(env=self.variables)
        result = runner.invoke(main, list(map(str, words)), stdin, catch_exceptions=False, prog_name="kimo")
        assert result.exit_code == code, result.output
        return result

    def json(self, *words, **options):
        return json.loads(self("--json", *words, **options).stdout)

    def error(self, *words, code=1):
        return self(*words, code=code).stderr
