"""Reads and pushes images with skopeo, and writes the registry logins that skopeo and cosign use."""

from django.conf import settings

from environments.builds.tools import ToolRunner
from environments.catalog import registries
from environments.runtime.logins import docker_config
from environments.runtime.spec import RegistryLogin, registry_of

# The only key for Docker Hub's login that every tool recognizes.
DOCKER_HUB = "https://index.docker.io/v1/"


def read(runner: ToolRunner, verb: str, *arguments: str, given: str) -> bytes:
    """Run `skopeo inspect` or `copy` on the image `given` ("" for the built one), and return the output."""
    prefix = "" if verb == "inspect" else "src-"
    return _run(runner, verb, prefix, given or registries.repository_of(runner.template), *arguments)


def push(runner: ToolRunner, layout: str) -> str:
    """Push an OCI layout in the runner's folder to Kimo's registry, and return `repository@digest`."""
    repository = registries.repository_of(runner.template)
    target = f"docker://{repository}:{runner.template.pk}"
    _run(runner, "copy", "dest-", repository, "--digestfile=digest", f"oci:{layout}", target)
    return f"{repository}@{(runner.folder / 'digest').read_text()}"


def write_logins(runner: ToolRunner) -> None:
    """Write the tenant's and Kimo's registry logins to config.json in the runner's folder."""
    template, logins = runner.template, {}
    if (image := template.definition.login_image) and (login := registries.tenant_login(template)):
        host = registry_of(image)
        is_hub = host.removeprefix("index.") == "docker.io"
        logins[DOCKER_HUB if is_hub else host] = login
    if settings.REGISTRY and (account := settings.REGISTRY.current_login()):
        # Whatever image a tenant names, Kimo's login applies only to this template's and its base's.
        for each in filter(None, [template, registries.find_base_owner(template)]):
            logins[registries.repository_of(each)] = RegistryLogin(*account)
    (runner.folder / "config.json").write_text(docker_config(logins))


def _run(runner: ToolRunner, verb: str, option_prefix: str, image: str, *arguments: str) -> bytes:
    """Run a skopeo command with the logins and the TLS setting for `image`, and return its output."""
    write_logins(runner)
    options = ["--retry-times=2", f"--{option_prefix}authfile=config.json"]
    options.append(f"--{option_prefix}tls-verify={not registries.is_plain_http(image)}")
    return runner.run("skopeo", "--insecure-policy", "--tmpdir=.", verb, *options, *arguments)
