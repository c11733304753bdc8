from django.contrib import admin

from environments.workloads.admin import WorkloadAdmin
from tests.toy_kind.models import Kiosk

admin.site.register(Kiosk, WorkloadAdmin)
