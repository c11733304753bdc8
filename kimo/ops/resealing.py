"""Encrypts every stored secret with the present KIMO_SECRET_KEY. It can run twice, and while Kimo runs."""

from collections.abc import Iterator
from typing import NamedTuple

from allauth.mfa.models import Authenticator
from django.apps import apps
from django.db.models import Model

from kimo.core import crypto
from projects.sso.models import TWO_FACTOR_CONTEXT

COLUMN_PREFIX = "sealed_"


class Outcome(NamedTuple):
    resealed: int
    unreadable: list[str]
    """The ids of the rows with a secret that none of the keys opens."""


def reseal_all() -> Outcome:
    """Reseal each `sealed_` column of every model, and each second factor, and return how that went.

    A column's context is its row's id, or the column that the model names in `sealed_by`. With that set to
    None, the context is not stored, and the model is skipped.
    """
    results = list(_reseal_second_factors())
    for model in apps.get_models():
        columns = [field.name for field in model._meta.fields if field.name.startswith(COLUMN_PREFIX)]
        if context := getattr(model, "sealed_by", "pk"):
            results += [result for column in columns for result in _reseal_column(model, column, context)]
    return Outcome(
        sum(is_done for _, is_done in results), sorted({pk for pk, is_done in results if not is_done})
    )


def _reseal_column(model: type[Model], column: str, context_column: str) -> Iterator[tuple[str, bool]]:
    """Yield the id of each row whose value had another key, and whether it could be resealed."""
    rows = model._default_manager.exclude(**{column: ""})
    for pk, context, sealed in rows.values_list("pk", context_column, column).iterator():
        try:
            if (resealed := crypto.reseal(sealed, context)) != sealed:
                rows.filter(pk=pk, **{column: sealed}).update(**{column: resealed})
                yield pk, True
        except crypto.SecretUnreadable:
            yield pk, False


def _reseal_second_factors() -> Iterator[tuple[str, bool]]:
    """Do as `_reseal_column` does, for authenticator apps' secrets and recovery codes' seeds."""
    for each in Authenticator.objects.select_related("user"):
        name = "secret" if "secret" in each.data else "seed"
        try:
            if (resealed := crypto.reseal(each.data[name], TWO_FACTOR_CONTEXT)) != each.data[name]:
                Authenticator.objects.filter(pk=each.pk, data=each.data).update(
                    data=each.data | {name: resealed}
                )
                yield str(each.user), True
        except crypto.SecretUnreadable:
            yield str(each.user), False
