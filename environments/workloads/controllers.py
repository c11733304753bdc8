from environments.controller.pod_actions import delete_orphans
from environments.controller.registry import PodController
from environments.workloads import survey
from kimo.core.scheduling.controllers import register

# A survey's pod is left over only if `kimo manage restored` was cut off.
register(PodController(name=survey.KIND, reconcile=lambda key, actor: delete_orphans(survey.KIND, key)))
