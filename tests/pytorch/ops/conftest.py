import pytest

from ottava.pytorch.ops import fuser


@pytest.fixture(autouse=True)
def _no_registered_fusions(monkeypatch):
    monkeypatch.setattr(fuser, "_fusions", {passes: [] for passes in fuser._fusions})
