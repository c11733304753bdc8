import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")  # They would load the whole API into a worker.

app = Celery("kimo", task_cls="kimo.core.queues:TracedTask")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.set_default()  # Threads do not inherit the current app.
