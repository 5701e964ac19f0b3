"""Releases of other packages, as `(major, minor)`."""

import importlib.metadata

Release = tuple[int, ...]


def release_of(version: str) -> Release:
    """`(3, 6)` for "3.6.0+git1234"."""
    return tuple(int(part) for part in version.split(".")[:2])


def installed(distribution: str) -> Release:
    """Its release, found without importing it. If it is missing that is `()`, which comes before every other."""
    try:
        return release_of(importlib.metadata.version(distribution))
    except importlib.metadata.PackageNotFoundError:
        return ()
