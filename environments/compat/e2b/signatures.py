"""Authenticates the URLs that the SDK signs for one download or upload.

A signature is a hash of the path, the operation, the user, an access token and an optional expiry. Where
E2B_SANDBOX_URL is set, such a URL does not name its sandbox, so the tokens of all sandboxes are tried.
"""

import base64
import hashlib
import time
from collections.abc import Iterator
from functools import lru_cache

from django.contrib.auth.models import AnonymousUser
from django.db.models import Q
from django.utils.crypto import constant_time_compare
from rest_framework import serializers
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request

from environments.compat.e2b import tokens
from environments.kinds.sandboxes.models import LIVE, Session
from environments.runs.files import MAX_PATH_BYTES
from environments.workloads import access_tokens
from environments.workloads.access_tokens import TokenPurpose
from kimo.core.api.parsing import check_text
from kimo.core.errors import Unauthenticated
from projects.models import ApiKey

_make_tokens = lru_cache(2**16)(access_tokens.make_all)


class SignedQuery(serializers.Serializer):
    path = serializers.CharField(max_length=MAX_PATH_BYTES, trim_whitespace=False, default="")
    username = serializers.CharField(max_length=100, trim_whitespace=False, default="")
    signature = serializers.RegexField(r"\Av1_[A-Za-z0-9+/]{43}\Z")
    signature_expiration = serializers.IntegerField(default=None)


class SignatureAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey] | None:
        """Return the key whose token has signed the URL, and tell the view its sandbox. None means unsigned.

        Raises Unauthenticated if the signature has expired, or no sandbox has made it.
        """
        if "signature" not in request.query_params:
            return None
        (form := SignedQuery(data=request.query_params)).is_valid(raise_exception=True)
        query, named_id = form.validated_data, request.headers.get(tokens.SANDBOX_HEADER)
        check_text([named_id or ""])
        if (expiry := query["signature_expiration"]) is not None and expiry < time.time():
            raise Unauthenticated("signature is already expired")  # Clients compare these words.
        operation = "read" if request.method in SAFE_METHODS else "write"
        start = hashlib.sha256(f"{query['path']}:{operation}:{query['username']}:".encode())
        signature = base64.b64decode(query["signature"].removeprefix("v1_") + "=")
        for sandbox_id, key_id, token in _list_tokens(named_id):
            digest = start.copy()
            digest.update((token if expiry is None else f"{token}:{expiry}").encode())
            if constant_time_compare(digest.digest(), signature):
                request.parser_context["view"].sandbox_id = sandbox_id
                return AnonymousUser(), tokens.get_live_key(key_id)
        raise Unauthenticated("This signature is wrong, or its sandbox is not running.")


def _list_tokens(sandbox_id: str | None) -> Iterator[tuple[str, str, str]]:
    """Yield the sandbox's id, key id and token for each that was issued, or those of all that can answer."""
    rows = Session.objects.filter(LIVE | Q(has_name=True, auto_resume_s__isnull=False))
    if sandbox_id:
        rows = Session.objects.filter(Q(pk=sandbox_id) | Q(line_id=sandbox_id, has_name=True))
    for pk, line_id, key_ids in rows.exclude(token_key_ids=[]).values_list("pk", "line_id", "token_key_ids"):
        for each_id in {pk, line_id or pk}:
            for key_id in key_ids:
                for token in _make_tokens(TokenPurpose.GUEST, each_id, key_id):
                    yield each_id, key_id, token
