"""The model of Hopper notices each kind of mistake that it is there for, when that is planted in a real kernel."""

import pytest
import torch
from support import attention
from support.attention import Case, conforms
from support.common import assert_identical
from support.hardware import ON_GPU

pytest.importorskip("triton")

from support import gluon

from ottava.kernels.attention import hopper_backward, hopper_sweeps
from ottava.kernels.sm90 import hopper, pipeline

pytestmark = pytest.mark.skipif(ON_GPU, reason="the model needs Triton's interpreter")
CASE = Case((300,), heads=(2, 1), dims=(128, 128), deterministic=True)


def nothing(*_args, **_options):
    pass


def attend():
    conforms(CASE, torch.device("cpu"), "hopper")


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        (pipeline, "_fence", "a write by TMA in _produce .* a read by threads in _consume .* not fenced"),
        (pipeline, "drain", "a TMA store in flight"),
        (pipeline, "set_count", "deadlock: .*_relay of program . waits for a count of 1"),
        (hopper_sweeps, "pass_turn", "deadlock: .*_consume of program . waits for named barrier"),
    ],
    ids=["fence", "drain", "count", "turn"],
)
def test_a_missing_step(hopper_device, monkeypatch, module, name, message):
    monkeypatch.setattr(module, name, nothing)
    with pytest.raises(gluon.Fault, match=message):
        attend()


def test_a_stage_that_is_released_while_wgmma_reads_it(hopper_device, monkeypatch):
    def hasty_products(queries, keys, n):
        in_flight = hopper_sweeps.head_products(queries.q, hopper_sweeps.acquire_parts(keys, n))
        pipeline.release(keys, n)
        return hopper.mma_wait(0, [in_flight])

    monkeypatch.setattr(hopper_sweeps, "_products", hasty_products)
    with pytest.raises(gluon.Fault, match=r"a write by TMA in _produce .* a read by wgmma .* not waited for"):
        attend()


def test_a_stage_that_is_read_before_it_is_full(hopper_device, monkeypatch):
    monkeypatch.setattr(hopper_sweeps, "acquire_parts", hopper_sweeps.parts_of)
    with pytest.raises(gluon.Fault, match=r"a read by wgmma .* a write by TMA in _produce .* not waited for"):
        attend()


def test_new_memory_holds_nan(hopper_device):
    x = torch.zeros(3, dtype=torch.bfloat16)
    assert all(new.isnan().all() for new in (torch.empty(3), torch.empty_like(x), x.new_empty(3)))


def test_a_product_that_is_used_while_in_flight(hopper_device, monkeypatch):
    wait = hopper.mma_wait
    monkeypatch.setattr(hopper, "mma_wait", lambda pending, values: wait(pending + 1, values))
    with pytest.raises(gluon.Fault, match="uses a product that is among the 1 still in flight"):
        attend()


def test_a_descriptor_that_is_larger_than_its_tensor(hopper_device, monkeypatch):
    def too_large(x, *tile, **options):
        return hopper.describe(x.view(-1)[:16], x.shape, x.stride(), tile, **options)

    monkeypatch.setattr(hopper_backward, "describe_matrix", too_large)
    with pytest.raises(gluon.Fault, match="TMA leaves its tensor"):
        attend()


def test_results_do_not_depend_on_which_warp_runs_first():
    results = []
    for seed in range(2):
        with pytest.MonkeyPatch.context() as patch:
            gluon.install(patch, seed)
            torch.manual_seed(0)
            results.append(attention.ours(CASE, attention.draw(CASE, "cpu")))
    assert_identical(*results)
