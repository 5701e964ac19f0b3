"""Which releases of transformers each depth of `convert` fits. Any release can import this module."""

import transformers

from ottava.common.releases import release_of

OLDEST = 5, 17  # whose registries of attention and experts we know. Later ones keep these public
NEWEST = 5, 27  # whose decoder layers `families.py` describes


def _installed() -> tuple[int, ...]:
    return release_of(transformers.__version__)


def too_old() -> str | None:
    """Why only linears can be converted, or None."""
    if _installed() >= OLDEST:
        return None
    return "transformers {} is older than {}.{}, so only linears convert".format(transformers.__version__, *OLDEST)


def too_new() -> str | None:
    """Why decoder layers cannot be fused, or None."""
    if _installed() <= NEWEST:
        return None
    return "transformers {} is newer than {}.{}, whose layers Ottava knows".format(transformers.__version__, *NEWEST)
