"""A session as E2B describes a sandbox."""

import json
import math
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone

from billing.tiers import Tier, get_tier
from environments.compat.e2b.network import dump_network
from environments.compat.e2b.volumes import dump_mounts
from environments.kinds.sandboxes.models import Session
from environments.kinds.sandboxes.pause_policy import OnTimeout
from environments.workloads import access_tokens, addresses
from environments.workloads.access_tokens import TokenPurpose
from kimo.core.errors import Invalid
from projects.models import ApiKey

# The SDK disables each feature that this version of envd, E2B's own guest, lacks.
ENVD_VERSION = "0.6.4"


def dump_identity(session: Session, sandbox_id: str) -> dict[str, Any]:
    """Return the sandbox's id, template and size."""
    tier = Tier(0, 0, 0)
    with suppress(Invalid):  # The operator has removed the session's tier.
        tier = get_tier(session.tier)
    chosen_snapshot_id = "" if session.restart_of else session.snapshot_id
    return {
        "sandboxID": sandbox_id,
        "templateID": chosen_snapshot_id or session.template.name,
        "alias": session.template.name,
        "clientID": "kimo",
        "envdVersion": ENVD_VERSION,
        "cpuCount": math.ceil(tier.cpu),
        "memoryMB": tier.memory_mib,
        "diskSizeMB": tier.disk_mib,
    }


def dump_access(session: Session, sandbox_id: str, key: ApiKey) -> dict[str, Any]:
    """Return where the sandbox is reached, and the tokens that the key has for it."""
    return {
        "domain": addresses.domain(),
        "envdAccessToken": access_tokens.make(TokenPurpose.GUEST, sandbox_id, key.pk),
        "trafficAccessToken": access_tokens.make(TokenPurpose.TRAFFIC, sandbox_id, key.pk),
    }


def dump_sandbox(session: Session, sandbox_id: str = "") -> dict[str, Any]:
    """Return the details of a running or paused sandbox. One that is still starting counts as running."""
    is_paused = session.state not in session.queue_states
    pause = {"pauseMode": "full" if session.accepts_runs else "filesystem"} if is_paused else {}
    return dump_identity(session, sandbox_id or session.route_id) | {
        **pause,
        **dump_network(session),
        "state": "paused" if is_paused else "running",
        "startedAt": session.started_at or session.created_at,
        "endAt": session.expires_at or timezone.now() + timedelta(seconds=session.max_lifetime_s),
        "expiresAt": _get_expiry(session) if is_paused else None,
        "pausedRetentionSeconds": session.paused_retention_s and round(session.paused_retention_s),
        "volumeMounts": dump_mounts(session),
        "lifecycle": {
            "onTimeout": "kill" if session.on_timeout == OnTimeout.END else "pause",
            "autoResume": session.auto_resume_s is not None,
        },
        "metadata": {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in session.metadata.items()
        },
    }


def _get_expiry(session: Session) -> datetime | None:
    """Return when a paused sandbox can no longer be resumed. One with no name was paused by Kimo's API."""
    if session.has_name:
        return session.retained_until
    return min(filter(None, [session.idle_at, session.expires_at]))
