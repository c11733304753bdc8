"""`kimo login` and `kimo logout`."""

import hashlib
import secrets
import socket
import time
import webbrowser
from urllib.parse import urlencode

import click

from kimo.cli import credentials, output
from kimo.cli.client import Api, Json, read_variable
from kimo.cli.errors import ApiResponseError, CliError
from kimo.core.login_codes import derive_code

APPROVAL_TIMEOUT_S = 600
POLL_S = 2


@click.command("login")
@click.argument("url", default="")
@click.option("--no-browser", is_flag=True, help="Only print the address, to open on any machine.")
def login_command(url: str, no_browser: bool) -> None:
    """Get a key of your own through the browser, and save it. URL is Kimo's address, or else KIMO_URL."""
    api = Api(needs_key=False, address=url)
    api.key = ""
    _find_identity(api)  # A wrong address fails here, before a browser opens.
    api.key = f"kimo_{secrets.token_hex(24)}"
    digest = hashlib.sha256(api.key.encode()).hexdigest()
    page = f"{api.origin}/admin/cli-login/?{urlencode({'key': digest, 'machine': socket.gethostname()})}"
    output.note(f"Open {page}")
    output.note(f"and enter the code {derive_code(digest)}")
    if not no_browser:
        webbrowser.open(page)
    deadline = time.monotonic() + APPROVAL_TIMEOUT_S
    while not (identity := _find_identity(api)):
        if time.monotonic() > deadline:
            raise CliError("The login was not approved in time. Run `kimo login` again.")
        time.sleep(POLL_S)
    credentials.store(api.origin, api.key)
    output.note(f"Logged in as {identity['user']} ({identity['role']}) until {identity['expires_at'][:10]}.")
    if read_variable("KIMO_API_KEY"):
        output.note("KIMO_API_KEY is set, and is used instead until you unset it.")


@click.command("logout")
def logout_command() -> None:
    """Revoke and forget the key that `kimo login` has saved."""
    api = Api(needs_key=False)
    if not (key := credentials.load().get(api.origin)):
        raise CliError(f"You are not logged in to {api.origin}.")
    api.key = key
    if _find_identity(api):
        api.call("POST", "me:revoke")
    credentials.store(api.origin, None)
    output.note(f"Logged out of {api.origin}.")


def _find_identity(api: Api) -> Json | None:
    """Return what the API says of the client's key, or None if it does not accept the key."""
    try:
        return api.get("me")
    except ApiResponseError as error:
        if error.status != 401:
            raise
    return None
