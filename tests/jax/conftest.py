"""JAX reads these settings when it first runs, so they are made while pytest collects."""

import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU

import jax

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _true_fp32():
    """On a GPU, JAX would multiply FP32 in TF32."""
    with jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None):
        yield


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """LLVM's passes take half of the time of these tests. XLA's own rewrites still run, and the casts get both."""
    quick = jax.default_backend() == "cpu" and request.path.name != "test_cast.py"
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def as_h100(monkeypatch):
    """Dispatch as on an H100. Without a GPU, the CPU multiplies FP8, and models cuDNN and Mosaic GPU."""
    from support import cudnn_model, mosaic_model

    from ottava.common.hardware import Hardware
    from ottava.jax.core import device

    if device.hardware().kind != "cuda":
        monkeypatch.setattr(device, "hardware", lambda: Hardware("cuda", 90, processors=3, cudnn=(9, 19, 0)))
        cudnn_model.install()
        mosaic_model.install()
    elif device.hardware().capability != 90:
        pytest.skip("expects the backends of Hopper")


@pytest.fixture
def fp32_gemms():
    """For comparing two programs closely: FP8 tensor cores round their partial sums."""
    import ottava

    with ottava.force(gemm="reference"):
        yield


@pytest.fixture
def mesh_of():
    """`mesh_of(dp=2, tp=2)` is a mesh of host devices, which become the default."""

    def make(**sizes):
        kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
        return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=jax.devices("cpu"))

    with jax.default_device(jax.devices("cpu")[0]):
        yield make
