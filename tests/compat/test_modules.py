"""What `import transformer_engine` gives, once `install` has run."""

import importlib
import inspect
import pickle
import pickletools
import re
import sys
from pathlib import Path

import pytest
import torch
from support.common import assert_identical, scaling_of, step, under

import ottava.pytorch
from ottava.common import recipe


def resolves(root, path):
    try:
        for part in path.split("."):
            root = getattr(root, part)
    except AttributeError:
        return False
    return True


def test_the_migration_table_is_true(te):
    page = (Path(__file__).parents[2] / "docs/migration.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?) \| (same|different|missing|compat) \|", page, re.MULTILINE)
    names = {name: status for cell, status in rows for name in re.findall(r"`([\w.]+)`", cell)}
    root = sys.modules["transformer_engine"]
    for name, status in names.items():
        path = name if name.startswith(("common.", "jax.")) else f"pytorch.{name}"
        if not name.startswith("jax.") or (importlib.util.find_spec("ottava.jax") and importlib.util.find_spec("flax")):
            assert resolves(root, path) == (status != "missing"), name
    assert len(names) > 150


def test_what_does_not_work_does_not_import(te):
    with pytest.raises(ImportError):
        from transformer_engine.pytorch.module.base import get_workspace  # noqa: F401
    for name in ("pytorch.cpu_offload_v1", "pytorch.internals", "pytorch.fp8.more", "debug", "cli"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(f"transformer_engine.{name}")


def test_layers_are_ours_with_their_signatures(te):
    for name in ("Linear", "GroupedLinear", "DotProductAttention", "TransformerLayer"):
        twin, ours = getattr(te, name), getattr(ottava.pytorch, name)
        assert issubclass(twin, ours) and inspect.signature(twin.__init__) == inspect.signature(ours.__init__)
    layer = pickle.loads(pickle.dumps(te.TransformerLayer(16, 32, 2)))
    assert isinstance(layer.self_attention.proj, te.Linear) and layer.__module__ == "transformer_engine.pytorch"


def test_state_dicts_have_transformer_engines_form(te, device):
    recorded = torch.load(Path(__file__).parents[1] / "parity/recorded/te_delayed_linear.pt", map_location="cpu")
    layer, fresh, x = te.Linear(64, 32), ottava.pytorch.Linear(64, 32), torch.randn(4, 64, device=device)
    assert layer.state_dict()["_extra_state"].shape == (0,)
    layer.load_state_dict(recorded["state_dict"])
    state = layer.state_dict()
    assert list(state) == list(recorded["state_dict"])

    def words(state):
        return {word for _, word, _ in pickletools.genops(bytes(state["_extra_state"].tolist())) if type(word) is str}

    assert words(state) - words(recorded["state_dict"]) == {"override_linear_precision"}
    fresh.load_state_dict(state)
    assert_identical(step(fresh, x, "delayed"), step(layer, x, "delayed"))
    assert_identical(tuple(layer.fp8_meta["scaling_bwd"]), tuple(fresh.fp8_meta["scaling_bwd"]))


def test_the_global_state_follows_autocast(te):
    manager, chosen = te.fp8.FP8GlobalStateManager, recipe.Float8BlockScaling()
    with te.fp8_autocast(fp8_recipe=chosen):
        assert manager.is_fp8_enabled() and manager.get_fp8_recipe() is chosen
        with te.autocast(False):
            assert not manager.is_fp8_enabled() and manager.quantization_state.autocast_depth == 2
    assert not manager.is_fp8_enabled()


def recompute_answers(te):
    return te.distributed.is_fp8_activation_recompute_enabled(), te.distributed.in_fp8_activation_recompute_phase()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("outer_fp8", [True, False])
def test_recompute_queries_see_the_fp8_of_the_moment(te, device, reentrant, outer_fp8):
    answers = []

    def function(x):
        answers.append(recompute_answers(te))
        with te.autocast(not outer_fp8):
            answers.append(recompute_answers(te))
        return x.sin()

    with te.autocast(outer_fp8):
        y = te.checkpoint(function, torch.ones(2, device=device, requires_grad=True), use_reentrant=reentrant)
        assert recompute_answers(te) == (False, False)
    y.sum().backward()
    assert answers == [(fp8, replay) for replay in (False, True) for fp8 in (outer_fp8, not outer_fp8)]
    assert recompute_answers(te) == (False, False)


def test_a_client_marks_its_own_recompute(te):
    with te.distributed.activation_recompute_forward(True, True):
        assert recompute_answers(te) == (False, True)
        with te.autocast():
            assert recompute_answers(te) == (True, True)
    assert recompute_answers(te) == (False, False)


def test_a_clients_own_recompute_gets_the_original_scales(te, device):
    """Megatron-Core runs a layer inside a `Function`, and again from a hook on a later tensor."""
    layer, x, seen = te.Linear(16, 16), torch.randn(4, 16, device=device, requires_grad=True), []

    def run(replaying):
        with under("delayed"), te.distributed.activation_recompute_forward(True, replaying):
            seen.append(layer(x).detach())

    class Forgetting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: run(False) or seen[0].clone())
        backward = staticmethod(lambda ctx, grad: None)

    y = Forgetting.apply(x) * 2
    y.register_hook(lambda grad: torch.enable_grad()(run)(True))
    history = scaling_of(layer).forward.amax_history.clone()
    y.sum().backward()
    assert_identical((seen[1], scaling_of(layer).forward.amax_history), (seen[0], history))


def test_packed_tokens_are_dealt_in_two_chunks(te):
    from transformer_engine_torch import thd_get_partitioned_indices

    bounds = torch.tensor([0, 4, 4, 12], dtype=torch.int32)
    shares = [thd_get_partitioned_indices(bounds, 12, 2, rank).tolist() for rank in (0, 1)]
    assert shares == [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]]


def test_full_sequences_have_int32_bounds(te, device):
    from transformer_engine.pytorch.attention.dot_product_attention.utils import get_full_cu_seqlens

    assert_identical(get_full_cu_seqlens(3, 5, device), torch.tensor([0, 5, 10, 15], dtype=torch.int32, device=device))


def test_attention_has_a_child_to_hook_which_adds_no_state(te):
    layer = te.MultiheadAttention(16, 2)
    keys, child = list(layer.state_dict()), layer.core_attention.fused_attention
    child.register_forward_hook(print, with_kwargs=True)
    assert layer.core_attention.fused_attention is child and list(layer.state_dict()) == keys
    assert not hasattr(ottava.pytorch.DotProductAttention(2, 8), "fused_attention")


def test_user_buffers_take_their_modes(te):
    modes = te.UserBufferQuantizationMode
    assert modes is te.module.base.UserBufferQuantizationMode
    assert {mode.name: mode.value for mode in modes} == {"NONE": "none", "FP8": "fp8"}
    te.module.base.initialize_ub(shape=[8, 8], tp_size=2, quantization_modes=list(modes))


def test_dummy_gradients_share_a_buffer_for_each_shape_and_dtype(te, device):
    dummy = te.module.base.get_dummy_wgrad
    first = dummy([3, 5], torch.bfloat16).fill_(1).requires_grad_()
    second, others = dummy([3, 5], torch.bfloat16), (dummy([5, 3], torch.bfloat16), dummy([3, 5], torch.float16))
    assert (second.shape, second.dtype, second.device, second.requires_grad) == ((3, 5), torch.bfloat16, device, False)
    assert second.data_ptr() == first.data_ptr() not in map(torch.Tensor.data_ptr, others) and second.all()
    assert not dummy([3, 5], torch.bfloat16, zero=True).any()


def test_a_fused_op_may_stand_for_a_layer_but_no_other_store_may(te):
    layer, calls = te.GroupedLinear(2, 8, 8, delay_wgrad_compute=True), []
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append("reduce"))
    layer._trigger_wgrad_accumulation_and_reduce_hooks()
    assert calls == ["reduce"] and layer.wgrad_store is None
    with pytest.raises(NotImplementedError, match="wgrad_store cannot become a list"):
        layer.wgrad_store = []


def test_an_add_in_place_overwrites_its_extra_input(te):
    x, extra = torch.ones(2), torch.ones(2)
    assert te.ops.AddExtraInput(in_place=True)(x, extra) is extra and extra.tolist() == [2, 2]
