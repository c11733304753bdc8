"""Reading and pushing images, and the logins for that, which cosign uses too."""

from django.conf import settings

from environments.builds.tools import Bench
from environments.catalog import registries
from environments.runtime.logins import docker_config
from environments.runtime.spec import RegistryLogin, registry_of

# The one name for it that every tool knows.
DOCKER_HUB = "https://index.docker.io/v1/"


def read(bench: Bench, verb: str, *arguments: str, given: str) -> bytes:
    side = "" if verb == "inspect" else "src-"
    return _run(bench, verb, side, given or registries.repository_of(bench.template), *arguments)


def push(bench: Bench, layout: str) -> str:
    """Returns the image's name by its digest."""
    repository = registries.repository_of(bench.template)
    target = f"docker://{repository}:{bench.template.pk}"
    _run(bench, "copy", "dest-", repository, "--digestfile=digest", f"oci:{layout}", target)
    return f"{repository}@{(bench.folder / 'digest').read_text()}"


def log_in(bench: Bench) -> None:
    """Kimo's own login is good for this template's repository alone, whatever image a tenant names."""
    template, logins = bench.template, {}
    if template.definition.image and (login := registries.tenants_login(template)):
        host = registry_of(template.definition.image)
        is_hub = host.removeprefix("index.") == "docker.io"
        logins[DOCKER_HUB if is_hub else host] = login
    if settings.REGISTRY and settings.REGISTRY.login:
        logins[registries.repository_of(template)] = RegistryLogin(*settings.REGISTRY.login)
    (bench.folder / "config.json").write_text(docker_config(logins))


def _run(bench: Bench, verb: str, side: str, image: str, *arguments: str) -> bytes:
    log_in(bench)
    options = ["--retry-times=2", f"--{side}authfile=config.json"]
    options.append(f"--{side}tls-verify={not registries.is_plain_http(image)}")
    return bench.run("skopeo", "--insecure-policy", "--tmpdir=.", verb, *options, *arguments)
