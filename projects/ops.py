"""Retention for keys and projects."""

from kimo.ops.retention import Rule, older_than, trace_rule
from projects.models import ApiKey, Project

RETENTION_RULES = [
    Rule(ApiKey, older_than("revoked_at")),
    Rule(ApiKey, older_than("expires_at")),
    trace_rule(Project),
]
