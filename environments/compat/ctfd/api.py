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
from environments.compat.ctfd.auth import KeyInAddress
from environments.compat.ctfd.errors import Internal, StillStarting, error_response
from environments.compat.ctfd.models import Challenge, Launch, LaunchQuerySet
from environments.compat.ctfd.serializers import show_challenge, show_launch
from environments.kinds.challenges.models import Instance, instances
from kimo.core.api.errors import as_kimo_error
from kimo.core.api.waiting import Hold
from kimo.core.errors import KimoError, NotFound
from projects.models import ApiKey, Project
from projects.views import ScopedViewSet

# A little less than the plugin's own patience, so that it hears why.
LONGEST_START_S = 590

log = logging.getLogger(__name__)


class PluginViewSet(ScopedViewSet):
    """Works in the key's project, or in `default` if the key has none."""

    schema = None
    authentication_classes = [KeyInAddress]
    open_to = (ApiKey.Only.INSTANCES,)
    repeatable = ("create",)

    @cached_property
    def project(self) -> Project:
        return self.scope.project(None, own=True)

    def live_launches(self) -> LaunchQuerySet:
        return Launch.objects.filter(challenge__project=self.project).live().with_instances().order_by("pk")

    def refuse(self, error: KimoError) -> JsonResponse:
        return error_response(error)

    def handle_exception(self, exception: Exception) -> Any:
        if not (refusal := as_kimo_error(exception)):
            log.error("A call from CTFd failed", exc_info=exception)
        return self.refuse(refusal or Internal("Kimo failed. Its log says why."))


class Health(PluginViewSet):
    def retrieve(self, request: Request) -> HttpResponse:
        """It takes a key, so that the plugin's settings page shows a wrong one."""
        return JsonResponse({"status": "OK", "project": self.project.name})


class Challenges(PluginViewSet):
    def list(self, request: Request) -> HttpResponse:
        launches = defaultdict(list)
        for launch in self.live_launches():
            launches[launch.challenge_id].append(launch)
        challenges = Challenge.objects.filter(project=self.project).order_by("pk")
        return _lines(show_challenge(challenge, launches[challenge.pk]) for challenge in challenges)

    def create(self, request: Request) -> HttpResponse:
        challenge = lifecycle.create_challenge(self.project, **self.body(serializers.ChallengeInput))
        return JsonResponse(show_challenge(challenge, []))

    def retrieve(self, request: Request, number: str) -> HttpResponse:
        challenge = lifecycle.find_challenge(self.project, number)
        return JsonResponse(show_challenge(challenge, [*self.live_launches().filter(challenge=challenge)]))

    def partial_update(self, request: Request, number: str) -> HttpResponse:
        body = self.body(serializers.ChallengeUpdate, partial=True)
        recreate = body.pop("strategy", None) == "recreate"
        lifecycle.update_challenge(self.project, number, recreate=recreate, actor=self.scope.actor, **body)
        return self.retrieve(request, number)

    def destroy(self, request: Request, number: str) -> HttpResponse:
        lifecycle.delete_challenge(self.project, number, actor=self.scope.actor)
        return JsonResponse({})


class Launches(PluginViewSet):
    def list(self, request: Request) -> HttpResponse:
        """Also those that are starting, since the plugin counts a team's mana from this."""
        return _lines(map(show_launch, self.live_launches().filter(**self.query(serializers.LaunchQuery))))

    def create(self, request: Request) -> HttpResponse:
        launch = lifecycle.start(self.project, **self.body(serializers.LaunchInput), actor=self.scope.actor)
        return _once_started(launch, Internal)

    def retrieve(self, request: Request, number: str, source: str) -> HttpResponse:
        return _once_started(lifecycle.find_launch(self.project, number, source), NotFound)

    def partial_update(self, request: Request, number: str, source: str) -> HttpResponse:
        return JsonResponse(
            show_launch(lifecycle.renew(self.project, number, source, actor=self.scope.actor))
        )

    def destroy(self, request: Request, number: str, source: str) -> HttpResponse:
        lifecycle.end(lifecycle.find_launch(self.project, number, source), actor=self.scope.actor)
        return JsonResponse({})


@csrf_exempt
def no_such_route(request: HttpRequest) -> JsonResponse:
    return error_response(NotFound("There is no such route. The plugin's address must end in /ctfd."))


def _once_started(launch: Launch, if_ended: type[KimoError]) -> HttpResponse:
    """The plugin takes any instance for a running one, and caches it. So the answer waits for the start."""

    def look() -> tuple[HttpResponse, bool]:
        instance = launch.instance
        if instance.is_over:
            cause = "Its time ran out" if instance.live else instance.reason
            return error_response(if_ended(f"The instance {instance} has ended. {cause}.")), False
        if instance.state in Instance.transitional_states:
            refusal = StillStarting(f"The instance {instance} has not started yet. {instance.reason}.")
            return error_response(refusal), True
        return JsonResponse(show_launch(launch)), False

    def look_again() -> tuple[HttpResponse, bool]:
        launch.instance = instances().get(pk=launch.instance_id)
        return look()

    response: Any
    response, is_starting = look()
    if is_starting:
        response.hold = Hold(launch.instance_id, LONGEST_START_S, look_again)
    return response


def _lines(results: Iterable[dict[str, Any]]) -> HttpResponse:
    lines = (json.dumps({"result": result}) + "\n" for result in results)
    return HttpResponse(lines, content_type="application/x-ndjson")
