"""Names objects so that two organizations with the same name can be told apart."""

from typing import Any

from django.db.models import Count, Model
from django.db.models.functions import Upper

from kimo.console.scopes import get_user_scope
from projects.models import Organization


def label_of(request: Any, instance: Model) -> str:
    """Return the object's name, with its id if it is an organization whose name the user sees twice."""
    if isinstance(instance, Organization) and instance.pk in _find_namesakes(request):
        return f"{instance} ({instance.pk})"
    return str(instance)


def _find_namesakes(request: Any) -> set[str]:
    """Return the ids of the user's organizations that share a name. They are cached on the request."""
    if not hasattr(request, "namesakes"):
        visible = get_user_scope(request).restrict(Organization.objects.annotate(key=Upper("name")))
        shared = visible.values("key").annotate(count=Count("pk")).filter(count__gt=1).values("key")
        request.namesakes = set(visible.filter(key__in=shared).values_list("pk", flat=True))
    return request.namesakes
