from kimo.settings import *  # noqa: F403

INSTALLED_APPS += ["tests.toy_kind"]  # noqa: F405
