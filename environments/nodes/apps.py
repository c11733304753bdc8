from django.apps import AppConfig


class NodesConfig(AppConfig):
    name = "environments.nodes"

    def ready(self) -> None:
        from environments.controller.kinds import registry
        from environments.nodes import receivers  # noqa: F401
        from environments.nodes.kind import Nodes
        from environments.nodes.models import Node
        from kimo.core.scheduling import agenda

        registry[Node.kind] = Nodes()
        agenda.ticks.add(Node.objects.all())
