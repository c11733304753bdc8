from rest_framework import serializers

from environments.catalog import lifecycle as catalog
from environments.workloads.views import WorkloadViewSet
from kimo.core.api.routing import Router
from tests.toy_kind.models import Kiosk


class KioskSerializer(serializers.ModelSerializer):
    class Meta:
        model = Kiosk
        fields = ("id", "project", "state", "urls")


class Kiosks(WorkloadViewSet):
    queryset = Kiosk.objects.all()
    serializer_class = KioskSerializer

    def create(self, request):
        project = self.scope.get_project(None, own=True)
        template = catalog.resolve(project.organization_id, request.data["template"])
        kiosk = Kiosk(organization=project.organization, project=project, template=template)
        kiosk.save_new(reason="Created", actor=self.scope.actor).enqueue_reconcile()
        return self.respond(kiosk, 201)


router = Router()
router.register("kiosks", Kiosks, "kiosk")
urlpatterns = router.urls
