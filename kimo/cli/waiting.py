"""Waiting for an object to settle."""

from functools import partial

from kimo.cli import kinds
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure
from kimo.cli.progress import Progress

LOOK_S = 2
FAILED = ("failed", "Failed", "error")


def state_of(item: Json) -> str:
    return item.get("state") or item.get("status") or item.get("phase") or ""


def reason_of(item: Json) -> str:
    return item.get("state_detail") or item.get("state_reason") or item.get("reason") or ""


def settle(api: Api, item: Json, progress: Progress) -> Json:
    kind = kinds.of_id(item.get("id", ""))
    while kind and (state_of(item) in kind.passing.split() or _is_being_replaced(item)):
        progress.message = f"{item['id']} is {state_of(item).lower()}. {reason_of(item)}".strip()
        item = api.patiently(partial(api.get, f"{kind.name}/{item['id']}", wait=LOOK_S))
    return item


def failure(item: Json) -> Failure:
    said = "".join(f"\n  {line}" for line in (item.get("last_logs") or "").splitlines()[-10:])
    return Failure(f"{item['id']} is in the state {state_of(item)}. {reason_of(item)}".strip() + said)


def _is_being_replaced(item: Json) -> bool:
    is_restarting = item.get("restarting") and item["phase"] not in ("Expired", "Failed", "Deleted")
    return is_restarting or (item.get("publication") or {}).get("state") == "copying"
