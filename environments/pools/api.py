"""Adds a pool's status to its template in the API. A pool has no routes of its own."""

from django.db.models import Prefetch
from drf_spectacular.utils import extend_schema, extend_schema_serializer, extend_schema_view
from rest_framework import serializers

from environments.catalog.api import Templates
from environments.catalog.models import Template
from environments.catalog.serializers import TemplateSerializer
from environments.pools.models import Spare


@extend_schema_serializer(component_name="Template")
class PooledTemplateSerializer(TemplateSerializer):
    spares = serializers.SerializerMethodField(help_text="How many are ready now.")
    pool_problem = serializers.SerializerMethodField(help_text="Why its spares fail, if they do.")

    def get_pool_problem(self, template: Template) -> str | None:
        pool = getattr(template, "pool", None)
        return pool.problem if pool and pool.problem else None

    def get_spares(self, template: Template) -> int:
        pool = getattr(template, "pool", None)
        if pool is None or template.state != Template.State.READY:
            return 0
        return sum(spare.state == Spare.State.READY for spare in pool.spares.all())


@extend_schema_view(
    create=extend_schema(responses=dict.fromkeys([200, 201], PooledTemplateSerializer)),
    rebuild=extend_schema(responses={201: PooledTemplateSerializer}),
)
class PooledTemplates(Templates):
    __doc__ = Templates.__doc__

    queryset = Template.objects.prefetch_related(
        Prefetch("pool__spares", Spare.objects.only("pool", "state"))
    )
    serializer_class = PooledTemplateSerializer
