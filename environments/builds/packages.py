"""Lists the packages of an SBOM under the names that OSV advisories use.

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
    """OSV's name for it, with any release after a colon, or the purl type if Kimo cannot look it up."""

    @property
    def database(self) -> str:
        return self.ecosystem.partition(":")[0]


def parse_sbom(sbom: bytes) -> list[Package]:
    """Return a Package for each component of a CycloneDX SBOM that has a package URL."""
    return [_parse_purl(each.purl) for each in msgspec.json.decode(sbom, type=Sbom).components if each.purl]


def _parse_purl(purl: str) -> Package:
    """Convert a package URL to OSV's naming. A deb or apk package becomes its source package."""
    url = urlsplit(purl)
    path, _, version = url.path.partition("@")
    (kind, *names), qualifiers = map(unquote, path.split("/")), dict(parse_qsl(url.query))
    if kind in ("deb", "apk") and (ecosystem := _distro_ecosystem(qualifiers.get("distro", ""))):
        source, _, source_version = qualifiers.get("upstream", "").partition("@")
        return Package(source or names[-1], source_version or unquote(version), ecosystem)
    name = (":" if kind == "maven" else "/").join(names)
    version = unquote(version).removeprefix("go" if kind == "golang" else "")
    return Package(name, version, ECOSYSTEMS.get(kind, kind))


def _distro_ecosystem(distro: str) -> str:
    """Return OSV's ecosystem for a purl's distro, such as "Debian:12" for "debian-12.5", or "" if unknown."""
    name, _, release = distro.partition("-")
    major, minor, *_ = *release.split("."), ""
    is_lts = major.isdecimal() and int(major[:4]) % 2 == 0 and minor == "04"
    numbered = {
        "debian": f"Debian:{major}",
        "alpine": f"Alpine:v{major}.{minor}",
        "ubuntu": f"Ubuntu:{release}:LTS" if is_lts else f"Ubuntu:{release}",
    }
    rolling = {"wolfi": "Wolfi", "chainguard": "Chainguard"}
    return rolling.get(name) or (numbered.get(name, "") if major.isdecimal() else "")
