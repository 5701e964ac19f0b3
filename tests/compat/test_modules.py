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

import ottava.compat
import ottava.pytorch
from ottava.common import recipe


@pytest.fixture
def te(monkeypatch):
    """Installed for one test only."""
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    for kind in (recipe.DelayedScaling, recipe.Format, recipe._FormatHelper):
        monkeypatch.setattr(kind, "__module__", kind.__module__)
    ottava.compat.install()
    yield importlib.import_module("transformer_engine").pytorch
    for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
        del sys.modules[name]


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
    for name in ("pytorch.cpp_extensions", "pytorch.internals", "pytorch.fp8.more", "debug", "cli"):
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
        with te.distributed.activation_recompute_forward(True, True), te.autocast(False):
            assert not manager.is_fp8_enabled() and manager.quantization_state.autocast_depth == 2
            assert te.distributed.is_fp8_activation_recompute_enabled()
    assert not (manager.is_fp8_enabled() or te.distributed.in_fp8_activation_recompute_phase())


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
