"""URLs of the console's pages. Every process uses this, so it imports nothing else of the console."""

from django.db.models import Model
from django.urls import reverse


def detail_url(instance: Model) -> str:
    return reverse(f"admin:{instance._meta.app_label}_{instance._meta.model_name}_change", args=[instance.pk])


def changelist_url(model: type[Model], **filters: str) -> str:
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist", query=filters)
