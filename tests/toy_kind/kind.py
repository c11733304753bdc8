import re

from django.db.models import Q

from environments.catalog.pods import pod_spec
from environments.controller import pod_actions
from environments.runtime import current
from environments.workloads import kinds
from environments.workloads.routing import Route, RouteState, Routing
from kimo.core.scheduling import deadlines
from tests.toy_kind.models import Kiosk

LIVE = Q(state__in=Kiosk.live_states)
kiosks = Kiosk.objects.select_related("project")


def reconcile(kiosk_id, actor):
    if not (kiosk := kiosks.filter(pk=kiosk_id).first()):
        pod_actions.delete_orphans(Kiosk.kind, kiosk_id)
        return
    apply_project_policy(kiosk, actor)
    pods = pod_actions.list_and_label(kiosk.owner)
    if not kiosk.needs_pod:
        deadlines.reschedule(kiosk, is_settled=pod_actions.tear_down(kiosk.ref, pods))
        return
    if not pods:
        current.workloads().create(pod_spec(kiosk.template, kiosk.ref, None, {}, None))
    elif pods[0].serving and kiosk.state == Kiosk.State.STARTING:
        kiosk.transition_to(Kiosk.open, reason="Its pod is ready", actor=actor, pod=pods[0])
    deadlines.reschedule(kiosk, is_settled=kiosk.is_served_by(pods))


def apply_project_policy(kiosk, actor):
    if kiosk.needs_pod and (halt := kiosk.project.halt_reason):
        kiosk.transition_to(Kiosk.close, reason=halt, actor=actor)


def describe(kiosk, port):
    return Route(kiosk.pk, public=True, state=RouteState.ACTIVE if kiosk.pod_ip else RouteState.STARTING)


kinds.register(
    kinds.Kind(
        rows=kiosks,
        running=LIVE,
        unfinished=LIVE,
        routed=LIVE,
        awaiting_pod=Q(state=Kiosk.State.STARTING),
        reconcile=reconcile,
        apply_project_policy=apply_project_policy,
        routing=Routing(
            find=lambda hosts: kiosks.filter(LIVE).in_bulk(hosts),
            describe=describe,
            host_pattern=re.compile(r"ksk-\w{20}"),
        ),
        urls="tests.toy_kind.api",
    )
)
