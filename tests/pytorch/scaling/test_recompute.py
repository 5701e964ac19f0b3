"""Recompute changes no bit of any output, gradient or scale. Backward always runs outside `autocast` here."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.common import RECIPES, assert_identical, output_grad, step, under
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ottava
import ottava.pytorch as te
from ottava.pytorch.scaling import replay

MODES = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "hooks": functools.partial(checkpoint, use_reentrant=False),
    "te": te.checkpoint,
    "te-hooks": functools.partial(te.checkpoint, use_reentrant=False),
}
STOCK = ["reentrant", "hooks"]


def directly(function, x):
    return function(x)


def model(device):
    return torch.nn.Sequential(
        te.Linear(32, 32, device=device), te.LayerNormMLP(32, 48, device=device), torch.nn.Tanh()
    )


def train(module, forward, wrap, schedule):
    """`schedule` lists microbatch numbers: the first mention is a forward, the second its backward."""
    torch.manual_seed(3)
    device, results, outputs = next(module.parameters()).device, [], {}
    for _ in range(2):
        for number in schedule:
            if number not in outputs:
                x = (torch.randn(9, 32) * 4.0**number).to(device).requires_grad_()
                outputs[number] = x, forward(module, wrap, x, number)
            else:
                x, out = outputs.pop(number)
                out.backward(output_grad(out) * 4.0**-number)
                results += [out.detach(), x.grad]
    return results, [p.grad for p in module.parameters()], module.state_dict()


def assert_unchanged(module, forward, wrap, schedule=(0, 1, 0, 2, 2, 1)):
    twin = copy.deepcopy(module)
    assert_identical(train(module, forward, wrap, schedule), train(twin, forward, directly, schedule))


def in_autocast(name):
    def forward(module, wrap, x, number):
        with under(name):
            return wrap(module, x)

    return forward


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", RECIPES)
def test_microbatches_in_flight(device, name, mode):
    assert_unchanged(model(device), in_autocast(name), MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_autocast_inside_the_checkpoint(device, mode):
    def forward(module, wrap, x, number):
        return wrap(lambda x: in_autocast("delayed")(module, directly, x, number), x)

    assert_unchanged(model(device), forward, MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_a_bound_recipe(device, mode):
    assert_unchanged(ottava.prepare(model(device), RECIPES["delayed"]()), lambda m, wrap, x, _: wrap(m, x), MODES[mode])


@pytest.mark.parametrize("mode", STOCK)
def test_each_microbatch_keeps_its_own_recipe(device, mode):
    def forward(module, wrap, x, number):
        return in_autocast(("delayed", "none", "mxfp8")[number])(module, wrap, x, number)

    assert_unchanged(model(device), forward, MODES[mode])


@pytest.mark.parametrize("mode", STOCK)
def test_a_layer_used_in_several_places(device, mode):
    def forward(module, wrap, x, number):
        def twice(x):
            x = module(x)
            with under("none"):
                return module(x)

        with under("delayed"):
            return module(wrap(module, wrap(twice, x)))

    module = model(device)
    twin = copy.deepcopy(module)
    got, want = train(module, forward, MODES[mode], (0, 1, 0, 1)), train(twin, forward, directly, (0, 1, 0, 1))
    assert_identical(got[::2], want[::2])
    torch.testing.assert_close(got[1], want[1])  # autograd adds the four uses' gradients in another order


@pytest.mark.parametrize("outer", STOCK)
@pytest.mark.parametrize("inner", STOCK)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_nested_checkpoints(device, outer, inner):
    def wrap(module, x):
        return MODES[outer](lambda x: MODES[inner](module[1:], MODES[inner](module[0], x)), x)

    assert_unchanged(model(device), in_autocast("delayed"), wrap)


@pytest.mark.parametrize("name", ["delayed", "current"])
def test_selective_checkpoint_can_keep_the_gemms(device, name):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.ottava.gemm.default])
    wrap = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    assert_unchanged(model(device), in_autocast(name), wrap)


@pytest.mark.parametrize("mode", MODES)
def test_eval_mode_and_a_switch_before_backward(device, mode):
    def forward(module, wrap, x, number):
        out = in_autocast("delayed")(module.train(number == 1), wrap, x, number)
        module.train(number != 1)
        return out

    assert_unchanged(model(device), forward, MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_cached_weights(device, mode):
    def forward(module, wrap, x, number):
        with under("delayed"):
            return wrap(lambda x: module(x, is_first_microbatch=number == 0), x)

    assert_unchanged(te.LayerNormMLP(32, 48, device=device), forward, MODES[mode])


@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
@pytest.mark.parametrize("option", ["checkpoint", "save_original_input"])
def test_the_layers_own_options(device, name, option):
    kind = te.LayerNormMLP if option == "checkpoint" else te.Linear
    layer, plain = kind(32, 32, device=device, **{option: True}), kind(32, 32, device=device)
    for module in (layer, plain):
        module.load_state_dict(layer.state_dict())
    assert_identical(*(train(module, in_autocast(name), directly, (0, 1, 0, 1)) for module in (layer, plain)))


def test_each_step_on_a_new_thread(device):
    module, results = model(device), []
    twin = copy.deepcopy(module)
    for x in torch.randn(3, 9, 32, device=device) * torch.tensor([1, 50, 0.1], device=device)[:, None, None]:
        thread = threading.Thread(
            target=lambda: results.append(step(module, x, "delayed", lambda x: MODES["reentrant"](module, x)))
        )
        thread.start()
        thread.join()
        assert_identical(results.pop(), step(twin, x, "delayed"))


def test_te_checkpoint_reaches_parameters_when_no_input_needs_a_gradient(device):
    module, x = model(device), torch.randn(4, 32, device=device)
    te.checkpoint(module, x).sum().backward()
    assert all(p.grad is not None for p in module.parameters())


@pytest.mark.parametrize("mode", MODES)
def test_microbatches_in_flight_from_different_threads(device, mode):
    def forward(*args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(in_autocast("delayed"), *args).result()

    assert_unchanged(model(device), forward, MODES[mode])


@pytest.mark.parametrize("mode", STOCK)
def test_calls_are_kept_for_as_long_as_their_checkpoint(device, mode, monkeypatch):
    def forward(module, wrap, x, number):
        return wrap(lambda x: torch.stack([module(x * (9 - call)) for call in range(8)]), x)

    monkeypatch.setattr(replay, "IN_FLIGHT", 3)
    layer = ottava.prepare(te.Linear(32, 32, device=device), RECIPES["delayed"]())
    twin = copy.deepcopy(layer)
    got, want = train(layer, forward, MODES[mode], (0, 1, 0, 1)), train(twin, forward, directly, (0, 1, 0, 1))
    assert_identical(got[::2], want[::2])
    torch.testing.assert_close(got[1], want[1])  # autograd adds the uses' gradients in another order
    for _ in range(60):
        MODES[mode](layer, torch.ones(1, 32, device=device, requires_grad=True))
    assert sum(len(calls.entries) for calls in layer._ottava.log._threads.values()) < 10


class Anonymous(torch.autograd.Function):
    """A reentrant checkpoint whose forward does not get its context."""

    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs[0], inputs[1].detach().requires_grad_()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


def test_an_unknown_checkpoint_is_right_or_says_why_not(device, monkeypatch):
    assert_unchanged(model(device), in_autocast("delayed"), Anonymous.apply)
    monkeypatch.setattr(replay, "IN_FLIGHT", 3)
    module, x = model(device), torch.randn(4, 32, device=device, requires_grad=True)
    outputs = [Anonymous.apply(module, x) for _ in range(5)]
    with pytest.raises(RuntimeError, match="over 3 checkpointed calls"):
        outputs[0].sum().backward()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Anonymous.apply, module, x).result()
    with pytest.raises(RuntimeError, match="from several threads"):
        outputs[-1].sum().backward()


@pytest.mark.parametrize("mode", STOCK)
def test_a_backward_pass_that_raises_does_not_mislead_the_next(device, mode):
    def fail(grad):
        raise MemoryError

    module = model(device)
    twin = copy.deepcopy(module)
    for each, wrap in ((module, MODES["hooks"]), (twin, directly)):
        x = torch.ones(9, 32, device=device, requires_grad=True)
        x.register_hook(fail)
        with pytest.raises(MemoryError):
            in_autocast("current")(each, wrap, x, 0).sum().backward()
        each.zero_grad()
    forward = in_autocast("delayed")
    assert_identical(train(module, forward, MODES[mode], (0, 0)), train(twin, forward, directly, (0, 0)))
