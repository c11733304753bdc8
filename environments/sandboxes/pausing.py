"""Makes a session's pod follow its last pause or resume."""

import asyncio
from contextlib import suppress

from django.db import transaction
from django.utils import timezone

from billing.tiers import get_tier
from environments.guest.client import Guest
from environments.runs import lifecycle as runs
from environments.runs import queue
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.sandboxes.models import Session
from kimo.core.errors import KimoError

PATIENCE_S = 2


def align(session: Session, pod: Pod, actor: str) -> None:
    """The guest stops the processes. The runtime takes the CPU away, since a guest can be subverted."""
    is_paused, guest = session.state == Session.State.PAUSED, session.guest
    if not guest or not (session.is_turning or (pod.frozen and not is_paused)):
        return
    if not is_paused:
        current.workloads().thaw(pod, get_tier(session.tier).cpu)
        if not _tell(guest, session.turn, frozen=False):
            session.amend(guest_wanted_since=session.guest_wanted_since or timezone.now())
            return
    elif not pod.frozen:
        runs.kill_cancelled(session, actor)
        _tell(guest, session.turn, frozen=True)
        current.workloads().freeze(pod)
    with transaction.atomic():
        if session.amend(applied_turn=session.turn):
            queue.promote(session)
        else:  # This came late, and may have undone the next turn.
            Session.objects.filter(pk=session.pk).update(applied_turn=-1, due_at=timezone.now())


def _tell(guest: Guest, turn: int, *, frozen: bool) -> bool:
    with suppress(KimoError):
        asyncio.run(guest.within(PATIENCE_S).freeze(turn, frozen=frozen))
        return True
    return False
