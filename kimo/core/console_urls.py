"""Absolute URLs of the console's pages, for emails and for pages outside the console."""

from django.conf import settings
from django.db.models import Model
from django.urls import reverse


def view_url(view: str, *args: str) -> str:
    """Return a view's absolute URL. It uses PUBLIC_URL, because a client can forge the Host header."""
    return settings.PUBLIC_URL.geturl() + reverse(view, args=args)


def object_url(instance: Model) -> str:
    """Return the absolute URL of the object's own page."""
    return view_url(f"admin:{instance._meta.app_label}_{instance._meta.model_name}_change", instance.pk)
