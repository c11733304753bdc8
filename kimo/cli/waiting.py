"""Waiting for an object to leave its transitional states, and reporting how it has ended up."""

from kimo.cli import kinds, output
from kimo.cli.client import Api, Json
from kimo.cli.errors import CliError
from kimo.cli.progress import ProgressBar
from kimo.core.app_files.notes import format_names

POLL_S = 2
FAILED_STATES = ("failed", "Failed", "error")


def get_state(item: Json) -> str:
    """Return an API object's state, whichever field its kind has that in, or "" if it has none."""
    return item.get("state") or item.get("status") or item.get("phase") or ""


def _get_reason(item: Json) -> str:
    """Return the most detailed reason that an API object gives for its state, or ""."""
    return item.get("state_detail") or item.get("state_reason") or item.get("reason") or ""


def wait_until_settled(api: Api, item: Json, progress: ProgressBar, *, only_update: bool = False) -> Json:
    """Poll an object until it is neither restarting, updating nor in a transitional state, and return it.

    With `only_update`, a transitional state is not waited for.
    """
    kind = kinds.find_by_id(item.get("id", ""))
    transitional = kind.transitional_states.split() if kind and not only_update else []
    while kind and (get_state(item) in transitional or _is_restarting_or_updating(item)):
        progress.message = f"{item['id']} is {get_state(item).lower()}. {_get_reason(item)}".strip()
        item = api.call_with_retry("GET", f"{kind.name}/{item['id']}", wait=POLL_S)
    return item


def wait_for_run(api: Api, run_path: str) -> Json:
    """Long-poll a run until it has ended, and return it."""
    while True:
        if (run := api.call_with_retry("GET", run_path, wait=60))["ended_at"]:
            return run


def state_error(item: Json) -> CliError:
    """Return the error for an object in the wrong state, with its reason and its last log lines."""
    summary = f"{item['id']} is in the state {get_state(item)}. {_get_reason(item)}"
    return CliError(summary.strip() + _format_last_logs(item))


def update_error(update: Json) -> CliError:
    """Return the error for an environment's failed update, with the app's last log lines."""
    return CliError(f"The {update['cause']} has failed. {update['reason']}.{_format_last_logs(update)}")


def print_conflicts(update: Json) -> None:
    """List on standard error the files that an update skipped because the environment had changed them."""
    if update["conflict_count"]:
        names = format_names(update["conflicts"], update["conflict_count"])
        output.note(f"Not updated, because the environment has changed them: {names}")
        output.note("Delete them there and try again. --replace also removes every file that it has made.")


def _format_last_logs(item: Json) -> str:
    """Return the last 10 of an object's `last_logs`, each indented on a new line."""
    return "".join(f"\n  {line}" for line in (item.get("last_logs") or "").splitlines()[-10:])


def _is_restarting_or_updating(item: Json) -> bool:
    """Return whether the object is a live instance that restarts, or an environment during an update."""
    is_restarting = item.get("restarting") and item["phase"] not in ("Expired", "Failed", "Deleted")
    return is_restarting or (item.get("last_update") or {}).get("state") in ("copying", "starting")
