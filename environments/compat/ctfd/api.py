"""The routes of chall-manager that the plugin calls."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework.request import Request

from environments.compat.ctfd import lifecycle, serializers
from environments.compat.ctfd.auth import PluginKeyAuthentication
from environments.compat.ctfd.errors import PluginInternalError, StillStarting, render_error
from environments.compat.ctfd.models import Challenge, Launch, LaunchQuerySet
from environments.compat.ctfd.serializers import dump_challenge, dump_launch
from environments.kinds.challenges.models import Instance, instances
from kimo.core.api.errors import as_kimo_error
from kimo.core.api.waiting import LongPoll
from kimo.core.errors import KimoError, NotFound
from projects.models import ApiKey, Project
from projects.views import ScopedViewSet

# This is a little less than the plugin's own timeout, so that the plugin gets the reason for a slow start.
START_TIMEOUT_S = 590

log = logging.getLogger(__name__)


class PluginViewSet(ScopedViewSet):
    """The base of the plugin's views. They work in the key's project, or in `default` if the key has none."""

    schema = None
    authentication_classes = [PluginKeyAuthentication]
    open_to = (ApiKey.Only.INSTANCES,)
    repeatable = ("create",)

    @cached_property
    def project(self) -> Project:
        return self.scope.get_project(None, own=True)

    def live_launches(self) -> LaunchQuerySet:
        return Launch.objects.filter(challenge__project=self.project).live().with_instances().order_by("pk")

    def render_error(self, error: KimoError) -> JsonResponse:
        return render_error(error)

    def handle_exception(self, exception: Exception) -> Any:
        """Return any exception in the plugin's error form, and log it if it is not a known error."""
        if not (error := as_kimo_error(exception)):
            log.error("A call from CTFd failed", exc_info=exception)
        return self.render_error(error or PluginInternalError("Kimo failed. Its log says why."))


class PluginHealthViewSet(PluginViewSet):
    def retrieve(self, request: Request) -> HttpResponse:
        """Return OK. This needs a key, so that the plugin's settings page reveals a wrong one."""
        return JsonResponse({"status": "OK", "project": self.project.name})


class ChallengeViewSet(PluginViewSet):
    def list(self, request: Request) -> HttpResponse:
        launches = defaultdict(list)
        for launch in self.live_launches():
            launches[launch.challenge_id].append(launch)
        challenges = Challenge.objects.filter(project=self.project).order_by("pk")
        return _render_ndjson(dump_challenge(challenge, launches[challenge.pk]) for challenge in challenges)

    def create(self, request: Request) -> HttpResponse:
        challenge = lifecycle.create_challenge(self.project, **self.parse_body(serializers.ChallengeInput))
        return JsonResponse(dump_challenge(challenge, []))

    def retrieve(self, request: Request, number: str) -> HttpResponse:
        challenge = lifecycle.find_challenge(self.project, number)
        return JsonResponse(dump_challenge(challenge, self.live_launches().filter(challenge=challenge)))

    def partial_update(self, request: Request, number: str) -> HttpResponse:
        body = self.parse_body(serializers.ChallengeUpdate, partial=True)
        recreate = body.pop("strategy", None) == "recreate"
        lifecycle.update_challenge(self.project, number, recreate=recreate, actor=self.scope.actor, **body)
        return self.retrieve(request, number)

    def destroy(self, request: Request, number: str) -> HttpResponse:
        lifecycle.delete_challenge(self.project, number, actor=self.scope.actor)
        return JsonResponse({})


class LaunchViewSet(PluginViewSet):
    def list(self, request: Request) -> HttpResponse:
        """List the live launches, even starting ones, since the plugin counts a team's quota from this."""
        launches = self.live_launches().filter(**self.parse_query(serializers.LaunchQuery))
        return _render_ndjson(map(dump_launch, launches))

    def create(self, request: Request) -> HttpResponse:
        launch = lifecycle.start_launch(
            self.project, **self.parse_body(serializers.LaunchInput), actor=self.scope.actor
        )
        return _respond_when_started(launch, PluginInternalError)

    def retrieve(self, request: Request, number: str, source: str) -> HttpResponse:
        return _respond_when_started(lifecycle.find_launch(self.project, number, source), NotFound)

    def partial_update(self, request: Request, number: str, source: str) -> HttpResponse:
        launch = lifecycle.renew_launch(self.project, number, source, actor=self.scope.actor)
        return JsonResponse(dump_launch(launch))

    def destroy(self, request: Request, number: str, source: str) -> HttpResponse:
        lifecycle.end_launch(lifecycle.find_launch(self.project, number, source), actor=self.scope.actor)
        return JsonResponse({})


@csrf_exempt
def no_such_route(request: HttpRequest) -> JsonResponse:
    return render_error(NotFound("There is no such route. The plugin's address must end in /ctfd."))


def _respond_when_started(launch: Launch, error_if_ended: type[KimoError]) -> HttpResponse:
    """Return the launch's response, which the waiting middleware delays while the instance is starting.

    The plugin takes any instance that it is given for a running one, and caches it.
    """

    def render() -> tuple[HttpResponse, bool]:
        """Return the response as of now, and whether the instance is still starting."""
        instance = launch.instance
        if instance.is_over:
            cause = "Its time ran out" if instance.live else instance.reason
            return render_error(error_if_ended(f"The instance {instance} has ended. {cause}.")), False
        if instance.state in Instance.transitional_states:
            error = StillStarting(f"The instance {instance} has not started yet. {instance.reason}.")
            return render_error(error), True
        return JsonResponse(dump_launch(launch)), False

    def reload_and_render() -> tuple[HttpResponse, bool]:
        launch.instance = instances().get(pk=launch.instance_id)
        return render()

    response: Any
    response, is_starting = render()
    if is_starting:
        response.long_poll = LongPoll(launch.instance_id, START_TIMEOUT_S, reload_and_render)
    return response


def _render_ndjson(results: Iterable[dict[str, Any]]) -> HttpResponse:
    lines = (json.dumps({"result": result}) + "\n" for result in results)
    return HttpResponse(lines, content_type="application/x-ndjson")
