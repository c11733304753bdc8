"""The fields and indexes that many models declare alike."""

from typing import Any

from django.db import models


def id_field(**options: Any) -> "models.CharField[str, str]":
    """Return a column for an object's id that is not a foreign key, compared byte by byte."""
    return models.CharField(max_length=32, db_collation="C", **options)


def optional_id_field(**options: Any) -> "models.CharField[str, str]":
    """Return a column for an object's id that is not a foreign key, and is empty by default."""
    return models.CharField(max_length=32, blank=True, default="", db_default="", **options)


def due_index(name: str) -> models.Index:
    """Return an index of the rows that have a `due_at`, in which the tick finds those that are due."""
    return models.Index(fields=["due_at"], condition=models.Q(due_at__isnull=False), name=name)


def newest_first_index(*columns: str, **options: Any) -> models.Index:
    """Return an index for a list that filters on `columns` and shows the newest rows first."""
    return models.Index(fields=[*columns, "-created_at", "-id"], **options)
