"""Logins for registries in Docker's format, which buildah, skopeo and cosign read too."""

import base64
import json
from collections.abc import Mapping

from environments.runtime.spec import RegistryLogin


def docker_config(logins: Mapping[str, RegistryLogin]) -> str:
    """Each is for the registry or the repository that it is listed under."""
    pairs = {place: f"{login.username}:{login.password}" for place, login in logins.items()}
    auths = {place: {"auth": base64.b64encode(pair.encode()).decode()} for place, pair in pairs.items()}
    return json.dumps({"auths": auths})
