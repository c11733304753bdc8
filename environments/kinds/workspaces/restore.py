"""After a restore, the volume may be newer or older than the rows. They follow it, and nothing is removed."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from django.conf import settings

from environments.controller import pod_actions
from environments.kinds.workspaces.models import LIVE, UNKNOWN_FILES, Environment, Update, environments
from environments.runtime import current
from environments.runtime.pod import Phase
from environments.runtime.spec import Owner, PodSpec
from environments.runtime.storage import FIRST_REVISION, SESSIONS
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.ids import new_id
from kimo.core.scheduling.deadlines import soon

# So many lines fit in a pod's log.
PAGE = 20_000
RUNTIME_PATIENCE_S = 20
ENTRY = re.compile(r"^\w+/([^/\n]+)/([0-9]{1,9}(?:\.part)?)$", re.M)
SESSION_ENTRY = re.compile(rf"^{SESSIONS}/([\w-]+)$", re.M)


class Survey(NamedTuple):
    """What is on the shared volume."""

    environments: dict[str, list[str]]
    """The names of each one's revisions, by its id."""
    sessions: set[str]
    """The ids of their workspaces."""


def survey() -> Survey:
    _wait_for_runtime()
    found = Survey(defaultdict(list), set())
    lines = 0
    while lines % PAGE == 0:
        owner = Owner(Environment.kind, new_id(Environment.id_prefix), "")
        listing = _output_of(current.storage().survey(owner, skipping=lines, most=PAGE))
        for owner_id, name in ENTRY.findall(listing):
            found.environments[owner_id].append(name)
        found.sessions.update(SESSION_ENTRY.findall(listing))
        if not (more := len(listing.splitlines()) - 1):
            break
        lines += more
    return found


def follow(found: dict[str, list[str]], *, actor: str) -> Iterator[str]:
    """Yields what an operator should know."""
    for environment in environments().filter(LIVE):
        names = found.get(environment.pk, [])
        if environment.revision and not any(map(str.isdecimal, names)):
            yield f"The workspace of {environment.pk} is missing. It will begin again from its template."
        _follow(environment, names, actor)
    for owner_id in sorted(found.keys() - set(Environment.objects.values_list("pk", flat=True))):
        yield f"The workspace {owner_id} has no environment. It is left as it is."


def _follow(environment: Environment, names: Collection[str], actor: str) -> None:
    whole = {int(name) for name in names if name.isdecimal()}
    # Each update takes a new number, so the highest is in use, unless it is known to have failed.
    news = environment.last_revision + (0 if environment.receiving else 1)
    is_as_it_was = environment.revision in whole and max(whole) < news
    revision = environment.revision if is_as_it_was else max(whole, default=0)
    by = {"reason": "Kimo was restored from a backup", "actor": actor}
    if update := environment.receiving:
        update.move(Update.finish if update.revision <= revision else Update.fail, **by)
        if update.state == Update.State.DONE and update.template_id:
            environment.amend(template_id=update.template_id, started_template_id=update.template_id)
    if revision != environment.revision and environment.revision and environment.needs_pod:
        environment.move(Environment.suspend, **by)
    if environment.revision and not revision:
        environment.amend(snapshot_id="", delivered_snapshot_id="", manifest_id="")
    elif revision != environment.revision and max(revision, environment.revision) > FIRST_REVISION:
        environment.amend(delivered_snapshot_id=UNKNOWN_FILES)
    last = max([environment.last_revision, *(int(name.removesuffix(".part")) for name in names)])
    if (revision, last, last) != (
        environment.revision,
        environment.last_revision,
        environment.pruned_revision,
    ):
        environment.amend(revision=revision, last_revision=last, pruned_revision=last, due_at=soon())


def _wait_for_runtime() -> None:
    """The local node may have been started only a moment ago."""
    deadline = time.monotonic() + RUNTIME_PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(RuntimeUnavailable):
            current.workloads().list()
            return
        time.sleep(0.5)


def _output_of(job: PodSpec) -> str:
    runtime, deadline, trouble = current.workloads(), time.monotonic() + settings.START_DEADLINE_S, ""
    try:
        while time.monotonic() < deadline:
            helper = pod_actions.run_helper(job, runtime.list(job.ref.owner.id))
            trouble = helper.explain() if helper else "Its pod was not made"
            if helper and helper.phase == Phase.SUCCEEDED:
                if (listing := runtime.logs(helper, PAGE + 1)).endswith("end\n"):
                    return listing
            elif helper and (helper.ended or helper.hopeless):
                trouble += f". {pod_actions.last_words(helper)}"
                break
            time.sleep(0.2)
        raise RuntimeUnavailable(f"The workspaces cannot be listed. {trouble.rstrip('. ')}.")
    finally:
        with suppress(RuntimeUnavailable):  # Then the sweep removes it.
            for pod in runtime.list(job.ref.owner.id):
                pod_actions.dismiss(pod)
