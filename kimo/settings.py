"""Everything that an operator sets comes from the environment. See docs/reference/settings.md."""

import warnings
from pathlib import Path
from typing import Any

from kimo import config
from kimo.config import billing, broker, builds, name_servers, operating, people, serving

PACKAGE = Path(__file__).parent
# A wheel carries these inside the package.
ASSETS = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent
HOME = config.home()

SECRET_KEY = config.secret_key()
SECRET_KEY_FALLBACKS = config.old_secret_keys()
PUBLIC_URL = config.public_url()
DOMAIN = config.domain()
WEB_ADDRESS = config.web_address()
TIERS = config.tiers()
TCP_HOST = config.tcp_host()
ALLOWED_USERS = config.allowed_users()
ALLOWED_CAPABILITIES = config.allowed_capabilities()
WEBHOOK_ALLOWED_NETWORKS = config.networks("KIMO_WEBHOOK_ALLOWED_NETWORKS")
TRUSTED_PROXIES = config.networks("KIMO_TRUSTED_PROXIES")
KEEPALIVE_S = serving.keepalive_s()
METRICS_TOKEN = config.token("KIMO_METRICS_TOKEN")
KEY_RATE = operating.rate("KIMO_KEY_RATE", "30000/min")
FAILURE_RATE = operating.rate("KIMO_FAILURE_RATE", "600/min")
DEFAULT_QUOTA = people.default_quota()
DELETION_GRACE_S = config.seconds("KIMO_DELETION_GRACE_S", "7d")
OIDC = people.openid_provider()

vars().update(config.email())
HAS_MAIL_SERVER = bool(config.text("KIMO_EMAIL_URL"))
EMAIL_TIMEOUT = 15
DEFAULT_FROM_EMAIL = config.text("KIMO_EMAIL_FROM", f"Kimo <kimo@{PUBLIC_URL.hostname}>")

RUNTIME = config.runtime()
ISOLATION_IS_OPTIONAL = config.isolation_is_optional()
NODE_SOCKET = HOME.node_socket
DISK = config.disk()
DEFAULT_IMAGE, HELPER_IMAGE, GUEST_IMAGE, BUILD_IMAGE = builds.images(RUNTIME)
FORCE_DELETE_AFTER_S = config.seconds("KIMO_FORCE_DELETE_AFTER_S", "120")
SWEEP_S = config.seconds("KIMO_SWEEP_S", "60")
START_DEADLINE_S = config.seconds("KIMO_START_DEADLINE_S", "5m")

REGISTRY = builds.registry()
REGISTRY_PULL_LOGIN = builds.login("KIMO_REGISTRY_PULL_LOGIN")
SOURCE_REGISTRIES = builds.source_registries()
ARCHITECTURE = builds.architecture()
BUILD_SIZE = builds.pod_size()
BUILD_NETWORKS = config.networks("KIMO_BUILD_NETWORKS")
EGRESS_PRIVATE_NAMES = name_servers.private_names()
INTERPRETER_PACKAGES = builds.interpreter_packages()
INTERPRETER_PIP_OPTIONS = config.text("KIMO_INTERPRETER_PIP_OPTIONS")
BUILD_DEADLINE_S = config.seconds("KIMO_BUILD_DEADLINE_S", "30m")
ADVISORIES = config.path("KIMO_ADVISORIES")
SCAN_FAILS_ON = config.choice("KIMO_SCAN_FAILS_ON", "high", "critical", "medium", "low", "unknown", "never")
SCAN_IGNORES = config.words("KIMO_SCAN_IGNORES")
SIGNING_KEY = builds.signing_key()
SIGNING_PASSWORD = config.text("KIMO_SIGNING_PASSWORD")
TRUSTED_KEYS = builds.trusted_keys()
REQUIRED_STEPS = builds.required_steps()

CURRENCY = billing.currency()
SELLER = config.text("KIMO_SELLER", "Kimo").replace("\\n", "\n")
PAYMENT_TERM_S = billing.payment_term_s()
CHARGE_DELAY_S = billing.charge_delay_s()
PDF_FONT = config.path("KIMO_PDF_FONT")
STRIPE = billing.stripe()
METER_TOKEN, *OLD_METER_TOKENS = billing.meter_tokens()
METER_SILENCE_S = billing.meter_silence_s()

KUBERNETES: dict[str, Any] = {
    "kubeconfig": config.kubeconfig(),
    "namespace": config.namespace(),
    "workspace_claim": config.workspace_claim(),
    "volume_class": config.text("KIMO_VOLUME_CLASS"),
    "runtime_class": config.text("KIMO_RUNTIME_CLASS"),
    "build_namespace": config.text("KIMO_BUILD_NAMESPACE"),
    "build_runtime_class": config.text("KIMO_BUILD_RUNTIME_CLASS"),
    "user_namespaces": config.choice("KIMO_BUILD_ISOLATION", "user-namespace", "none") != "none",
    "evict_after_s": round(config.seconds("KIMO_EVICT_AFTER_S", "30")),
    "gateway_namespace": config.text("KIMO_GATEWAY_NAMESPACE"),
    "gateway_networks": config.networks("KIMO_GATEWAY_NETWORKS"),
    "dns_networks": name_servers.networks(),
    "egress_address": name_servers.egress_address(),
    "cluster_networks": config.networks("KIMO_CLUSTER_NETWORKS"),
}

_database = {"connect_timeout": 3, "tcp_user_timeout": 10_000, **config.database()}
_pool = {"min_size": 1, "max_size": 10, "timeout": 3, "max_idle": 30, "reconnect_timeout": 2}
DATABASES = {
    "default": {
        "ENGINE": "kimo.core.db.postgres",
        "NAME": _database.pop("dbname", "kimo"),
        "OPTIONS": {**_database, "pool": _pool},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

SPOOL = config.path("KIMO_SPOOL") or HOME.path / "spool"
STORAGES = {
    "default": config.object_storage(),
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}

REDIS_URL = config.redis_url()
CELERY_BROKER_URL = broker.url(REDIS_URL)
CELERY_BROKER_CHANNEL_ERROR_RETRY = True  # Or a worker exits when its Redis becomes a replica.
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_BROKER_TRANSPORT_OPTIONS = {"socket_connect_timeout": 1, "socket_timeout": 3}
CELERY_TASK_IGNORE_RESULT = True
# The tick repeats what could not be queued. Kombu's own retry goes on to use a channel that it has closed.
CELERY_TASK_PUBLISH_RETRY = False
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
# With a prefetch limit, a pool of threads stalls for seconds whenever the limit is reached.
CELERY_WORKER_PREFETCH_MULTIPLIER = 0

INSTALLED_APPS = [
    "unfold.apps.BasicAppConfig",
    "kimo.apps.ConsoleConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "allauth",
    "allauth.account",
    "allauth.mfa",
    "allauth.socialaccount",
    "kimo",
    "kimo.core",
    "projects",
    "projects.sso",
    "projects.webhooks",
    "billing",
    "billing.payments",
    "environments.catalog",
    "environments.controller",
    "environments.workloads",
    "environments.nodes",
    "environments.snapshots",
    "environments.pools",
    "environments.runs",
    "environments.volumes",
    "environments.kinds.workspaces",
    "environments.kinds.challenges",
    "environments.kinds.sandboxes",
    "environments.egress",
    "environments.builds",
    "environments.compat.ctfd",
    "environments.compat.e2b.templates",
]
MIDDLEWARE = [
    "kimo.core.api.waiting.waiting_middleware",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "allauth.account.middleware.AccountMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "kimo.console.middleware.ConsoleErrorMiddleware",
]
ROOT_URLCONF = "kimo.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "kimo.console.account_urls.site_context",
            ]
        },
    }
]
TIME_ZONE = "UTC"
USE_I18N = False
FORMAT_MODULE_PATH = "kimo.formats"

# Proxies reach Kimo under many names, and a Host header is only ever echoed to the client that sent it.
ALLOWED_HOSTS = ["*"]
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
vars().update(operating.https())
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = PUBLIC_URL.scheme == "https"
# The gateway keeps kimo_ cookies from workloads. A browser lets no other host's script plant a __Host- one.
_COOKIE_PREFIX = "__Host-kimo_" if SESSION_COOKIE_SECURE else "kimo_"
SESSION_COOKIE_NAME = f"{_COOKIE_PREFIX}session"
CSRF_COOKIE_NAME = f"{_COOKIE_PREFIX}csrf"
CSRF_COOKIE_HTTPONLY = True  # A page on another port of the console's host could read it otherwise.
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
LOGIN_URL = "admin:login"
LOGIN_REDIRECT_URL = "admin:index"
LOGOUT_REDIRECT_URL = "admin:login"
PASSWORD_RESET_TIMEOUT = 24 * 3600
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword")
]

ACCOUNT_ADAPTER = "kimo.console.accounts.AccountAdapter"
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_RATE_LIMITS = False  # Kimo's own limits hold under races, and the forms below apply them.
ACCOUNT_FORMS = {"reauthenticate": "kimo.console.accounts.PasswordAgainForm"}
MFA_ADAPTER = "kimo.console.accounts.TwoFactorAdapter"
MFA_FORMS = {
    "authenticate": "kimo.console.accounts.CodeForm",
    "reauthenticate": "kimo.console.accounts.CodeAgainForm",
}
MFA_TOTP_ISSUER = "Kimo"
MFA_TOTP_TOLERANCE = 1
SOCIALACCOUNT_ADAPTER = "kimo.console.accounts.SingleSignOnAdapter"
# django-allauth remembers here which one-time codes have been used, so all web processes must share it.
CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.db.DatabaseCache",
        "LOCATION": "core_cache",
        "OPTIONS": {"MAX_ENTRIES": 10_000},
    }
}

STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True
warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["projects.auth.KeyAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["projects.auth.HasKey"],
    "DEFAULT_PARSER_CLASSES": ["kimo.core.api.parsing.JSONParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "kimo.core.api.parsing.JSONOnlyNegotiation",
    "DEFAULT_PAGINATION_CLASS": "kimo.core.api.pagination.NewestFirstPagination",
    "DEFAULT_SCHEMA_CLASS": "kimo.core.api.schema.AutoSchema",
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "kimo.core.api.errors.handle_exception",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Kimo",
    "DESCRIPTION": "On-demand compute on Kubernetes.",
    "VERSION": "1",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_AUTHENTICATION": [],
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
    "SWAGGER_UI_SETTINGS": {"deepLinking": True, "validatorUrl": None},
    "PREPROCESSING_HOOKS": ["kimo.core.api.schema.drop_optional_slash"],
    "POSTPROCESSING_HOOKS": [],
}

UNFOLD = {
    "SITE_TITLE": "Kimo",
    "SITE_HEADER": "Kimo",
    "SITE_SYMBOL": "bedtime",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "href": f"{STATIC_URL}kimo/icon.svg"}],
    "STYLES": [f"{STATIC_URL}kimo/console.css"],
    "SHOW_HISTORY": False,
}

LOGGING = operating.logging()
