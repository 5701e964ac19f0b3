"""Without a GPU, kernels run in Triton's interpreter. That must be chosen before Triton is imported."""

import importlib.util
import os
import sys

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith("NVTE_")]:
    del os.environ[name]


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """The GPU where there is one, else the CPU, each with its default backends."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def kernel_device(device, monkeypatch):
    """A device that runs our Triton kernels: the GPU, or the CPU dressed as an H100 with the interpreter behind it."""
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    if not HAS_GPU:
        from support import interpreter

        interpreter.install(monkeypatch)
    return device


@pytest.fixture
def hopper_device(device, monkeypatch):
    """A device that runs our Gluon kernels too: a Hopper GPU, or the CPU with a model of one."""
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    if not HAS_GPU:
        from support import gluon

        gluon.install(monkeypatch)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return device


@pytest.fixture
def stand_in(monkeypatch):
    """Ottava answers to `import transformer_engine`, for one test only."""
    from ottava import compat
    from ottava.common import recipe

    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    for kind in (recipe.DelayedScaling, recipe.Format, recipe._FormatHelper):
        monkeypatch.setattr(kind, "__module__", kind.__module__)
    compat.install()
    yield
    for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
        del sys.modules[name]
