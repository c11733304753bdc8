import os
from pathlib import Path

ROOT = Path(__file__).parents[1]

SECRET_KEY = os.environ["SECRET_KEY"]
ALLOWED_HOSTS = ["*"]  # Only Kimo's gateway reaches it.
INSTALLED_APPS = ["book"]
ROOT_URLCONF = "book.urls"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ROOT / "db.sqlite3"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
