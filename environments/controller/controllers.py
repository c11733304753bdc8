from django.conf import settings

from environments.controller import guests, sweep
from environments.controller.registry import PodController
from environments.guest import bundle
from kimo.core.scheduling.controllers import Controller, register

register(Controller(name="sweep", reconcile=sweep.sweep, every_s=settings.SWEEP_S))
register(PodController(name=bundle.KIND, reconcile=guests.clean_up_installer))
