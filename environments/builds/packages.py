"""From an SBOM to the names that advisories use.

osv-scanner can read an SBOM itself, but then looks a distribution's package up by its own name, in every
release. Advisories name the source package, in one release: so it would miss glibc's for libc6.
"""

from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec
from msgspec import Struct

ECOSYSTEMS = {
    "cargo": "crates.io",
    "composer": "Packagist",
    "cran": "CRAN",
    "gem": "RubyGems",
    "golang": "Go",
    "hackage": "Hackage",
    "hex": "Hex",
    "maven": "Maven",
    "npm": "npm",
    "nuget": "NuGet",
    "pub": "Pub",
    "pypi": "PyPI",
}


class Component(Struct):
    purl: str = ""


class Sbom(Struct):
    components: list[Component] = []


class Package(NamedTuple):
    name: str
    version: str
    ecosystem: str
    """OSV's, with any release after a colon. For a kind that Kimo cannot look up, the SBOM's word for it."""

    @property
    def database(self) -> str:
        return self.ecosystem.partition(":")[0]


def listed_in(sbom: bytes) -> list[Package]:
    return [_package(each.purl) for each in msgspec.json.decode(sbom, type=Sbom).components if each.purl]


def _package(purl: str) -> Package:
    url = urlsplit(purl)
    path, _, version = url.path.partition("@")
    (kind, *names), qualifiers = map(unquote, path.split("/")), dict(parse_qsl(url.query))
    if kind in ("deb", "apk") and (ecosystem := _distribution(qualifiers.get("distro", ""))):
        source, _, source_version = qualifiers.get("upstream", "").partition("@")
        return Package(source or names[-1], source_version or unquote(version), ecosystem)
    name = (":" if kind == "maven" else "/").join(names)
    return Package(
        name, unquote(version).removeprefix("go" if kind == "golang" else ""), ECOSYSTEMS.get(kind, kind)
    )


def _distribution(distro: str) -> str:
    name, _, release = distro.partition("-")
    major, minor, *_ = *release.split("."), ""
    is_lts = major.isdecimal() and int(major[:4]) % 2 == 0 and minor == "04"
    numbered = {
        "debian": f"Debian:{major}",
        "alpine": f"Alpine:v{major}.{minor}",
        "ubuntu": f"Ubuntu:{release}" + ":LTS" * is_lts,
    }
    rolling = {"wolfi": "Wolfi", "chainguard": "Chainguard"}
    return rolling.get(name) or (numbered.get(name, "") if major.isdecimal() else "")
