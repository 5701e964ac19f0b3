"""Real clients of Transformer Engine, unmodified, under `ottava run`. They use the GPU where there is one."""

import pytest
from support.clients import trained

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("client", ["accelerate", "lightning"])
def test_it_trains_in_fp8_on_our_kernels(device, client):
    trained(device, client)
