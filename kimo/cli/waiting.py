"""Waiting for an object to settle."""

from functools import partial

from kimo.cli import kinds, output
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure
from kimo.cli.progress import Progress

LOOK_S = 2
FAILED = ("failed", "Failed", "error")


def state_of(item: Json) -> str:
    return item.get("state") or item.get("status") or item.get("phase") or ""


def reason_of(item: Json) -> str:
    return item.get("state_detail") or item.get("state_reason") or item.get("reason") or ""


def settle(api: Api, item: Json, progress: Progress, *, until_updated: bool = False) -> Json:
    """Return the object once it is in no passing state, or with `until_updated`, after its update."""
    kind = kinds.of_id(item.get("id", ""))
    passing = kind.transitional_states.split() if kind and not until_updated else []
    while kind and (state_of(item) in passing or _is_being_replaced(item)):
        progress.message = f"{item['id']} is {state_of(item).lower()}. {reason_of(item)}".strip()
        item = api.patiently(partial(api.get, f"{kind.name}/{item['id']}", wait=LOOK_S))
    return item


def failure(item: Json) -> Failure:
    return Failure(f"{item['id']} is in the state {state_of(item)}. {reason_of(item)}".strip() + _logs(item))


def update_failure(update: Json) -> Failure:
    """Return the error for an environment's update that has failed, with the app's last output."""
    return Failure(f"The {update['cause']} has failed. {update['reason']}.{_logs(update)}")


def note_conflicts(update: Json) -> None:
    """Print the files that an update has left as they were, because the environment had changed them."""
    if count := update["conflict_count"]:
        listed = update["conflicts"][:20]
        more = f", and {count - len(listed):,} more" if count > len(listed) else ""
        output.note(f"Not updated, because the environment has changed them: {', '.join(listed)}{more}")
        output.note("Delete them there and try again. --replace also removes every file that it has made.")


def _logs(item: Json) -> str:
    return "".join(f"\n  {line}" for line in (item.get("last_logs") or "").splitlines()[-10:])


def _is_being_replaced(item: Json) -> bool:
    is_restarting = item.get("restarting") and item["phase"] not in ("Expired", "Failed", "Deleted")
    return is_restarting or (item.get("last_update") or {}).get("state") in ("copying", "starting")
