"""Fetch releases of a package with pip, so that its index settings hold. Only wheels are taken, so no code runs."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from patchkit.cli.rules_file import BadInput

_LISTING = "Available versions:"


def _pip(purpose: str, *arguments: str) -> str:
    options = "--only-binary=:all:", "--ignore-requires-python", "--disable-pip-version-check"
    result = subprocess.run([sys.executable, "-m", "pip", *arguments, *options], capture_output=True, text=True)
    if result.returncode:
        raise BadInput(f"cannot {purpose}. pip says: {result.stderr.strip().rpartition(chr(10))[2]}")
    return result.stdout


def _published(package: str) -> list[Version]:
    listing = _pip(f"list the releases of {package}", "index", "versions", package).partition(_LISTING)[2]
    return [Version(name) for name in listing.partition("\n")[0].split(",")]


def releases_named(package: str, text: str) -> list[Version]:
    """In order. `text` lists, between commas, exact versions, `latest`, and the bounds of one range."""
    items = [item.strip() for item in text.split(",")]
    bounds = [item for item in items if item.startswith(tuple("<>=!~"))]
    try:
        span = SpecifierSet(",".join(bounds))
        chosen = {Version(item) for item in items if item not in (*bounds, "latest")}
    except (InvalidSpecifier, InvalidVersion):
        raise click.UsageError(
            f"--versions takes a list such as 0.24.0,latest or '>=1.9,<1.15', not {text!r}."
        ) from None
    published = _published(package) if bounds or "latest" in items else []
    within = set(span.filter(published if bounds else []))
    if bounds and not within:
        raise click.UsageError(f"No release of {package} is {span}. The newest is {max(published)}.")
    return sorted(chosen | within | ({max(published)} if "latest" in items else set()))


def unpacked(package: str, versions: list[Version]) -> Iterator[Path]:
    """A folder that holds each release's source in turn, with progress on standard error."""
    with tempfile.TemporaryDirectory(prefix="patchkit-") as folder:

        def download(version: Version) -> Path:
            own, wanted = Path(folder, str(version)), f"{package}=={version}"
            _pip(f"download {wanted}", "download", "--quiet", "--no-deps", "--dest", str(own), wanted)
            return next(own.glob("*.whl"))

        with ThreadPoolExecutor(4) as pool:
            wheels = list(_counted(f"downloading {package}", versions, pool.map(download, versions)))
        for wheel in _counted(f"checking {package}", versions, iter(wheels)):
            with tempfile.TemporaryDirectory(dir=folder) as source, zipfile.ZipFile(wheel) as archive:
                archive.extractall(source, [name for name in archive.namelist() if name.endswith((".py", "METADATA"))])
                yield Path(source)


def _counted(action: str, versions: list[Version], items: Iterator[Path]) -> Iterator[Path]:
    for number, version in enumerate(versions, 1):
        click.echo(f"{action} {version} ({number} of {len(versions)})", err=True)
        yield next(items)
