"""Logins for registries in Docker's format, which buildah, skopeo and cosign read too."""

import base64
import json
from collections.abc import Mapping

from environments.runtime.spec import RegistryLogin


def docker_config(logins: Mapping[str, RegistryLogin]) -> str:
    """Return the text of a Docker config.json with these logins, keyed by registry or repository."""
    pairs = {scope: f"{login.username}:{login.password}" for scope, login in logins.items()}
    auths = {scope: {"auth": base64.b64encode(pair.encode()).decode()} for scope, pair in pairs.items()}
    return json.dumps({"auths": auths})
