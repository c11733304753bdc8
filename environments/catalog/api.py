from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from environments.catalog import lifecycle
from environments.catalog.models import Template
from environments.catalog.serializers import TemplateInput, TemplateQuery, TemplateSerializer
from kimo.core.api.views import StateMachineViewSet, verb
from projects.auth import ProjectKeysOnlyRead
from projects.views import ScopedViewSet


@extend_schema_view(list=extend_schema(parameters=[TemplateQuery]))
class Templates(ListModelMixin, RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """What a workload runs. Each object is one version, and never changes. A name means the ready one."""

    queryset = Template.objects.all()
    serializer_class = TemplateSerializer
    permission_classes = [ProjectKeysOnlyRead]
    project_column = None

    def get_object(self) -> Template:
        """A name stands for its ready version."""
        named = {"organization": self.key.organization_id, "name": self.kwargs["id"].lower()}
        visible = self.get_queryset()
        by_id = visible.filter(pk=self.kwargs["id"]).first()
        return by_id or get_object_or_404(visible, **named, state=Template.State.READY)

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(**self.query(TemplateQuery)) if self.action == "list" else queryset

    @extend_schema(request=TemplateInput)
    def create(self, request: Request) -> Response:
        """A changed definition makes a new version of the name. The same one answers 200."""
        body = self.body(TemplateInput)
        template, is_new = lifecycle.register(self.key.organization, actor=self.scope.actor, **body)
        return self.answer(template, 201 if is_new else 200)

    @verb()
    def deprecate(self, request: Request, id: str) -> Response:
        """The name stops resolving to this version. Whoever pins its digest can still run it."""
        return self.act(lifecycle.deprecate)
