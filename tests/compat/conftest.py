import importlib
import sys

import pytest

import ottava.compat
from ottava.common import recipe


@pytest.fixture
def te(monkeypatch):
    """`transformer_engine.pytorch`, installed for one test only."""
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    for kind in (recipe.DelayedScaling, recipe.Format, recipe._FormatHelper):
        monkeypatch.setattr(kind, "__module__", kind.__module__)
    ottava.compat.install()
    yield importlib.import_module("transformer_engine").pytorch
    for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
        del sys.modules[name]
