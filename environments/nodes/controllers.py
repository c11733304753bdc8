from environments.controller.registry import PodController
from environments.nodes import metering, reconciler
from environments.nodes.cluster_tests import pods as test_pods
from environments.nodes.cluster_tests import reconciler as cluster_tests
from environments.nodes.models import Node
from kimo.core.models import ClusterTest
from kimo.core.scheduling.controllers import register

register(
    PodController(
        name=Node.kind,
        reconcile=reconciler.reconcile,
        rows=Node.objects.all(),
        key="name",  # The runtime knows a node by nothing else.
        deadlines=[metering.SILENCE_DEADLINE],
        apply_deadlines=metering.mark_silent_meters,
        find_drifted=lambda pods: reconciler.find_drifted(),
    )
)
register(
    PodController(
        name=test_pods.KIND,
        reconcile=cluster_tests.reconcile,
        rows=ClusterTest.objects.all(),
        key="run_id",
        find_unfinished=cluster_tests.running_ids,
    )
)
