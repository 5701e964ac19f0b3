"""`make_graphed_callables`. Without a GPU, `support.graphs` stands in for the graphs, and no memory is shared."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import graphs
from support.common import RECIPES, assert_identical, under

import ottava.pytorch as te

BF16 = torch.bfloat16


@pytest.fixture
def device(device, monkeypatch):
    if device.type == "cpu":
        graphs.install(monkeypatch)
    return device


def noise(device, *shape):
    return torch.randn(shape or (32, 128), dtype=BF16, device=device, requires_grad=True)


def with_twin(model):
    twin = copy.deepcopy(model)
    for weight in (*model.parameters(), *twin.parameters()):
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    return model, twin


def compare_and_update(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        assert_identical((ours.grad, ours.main_grad), (theirs.grad, theirs.main_grad))
        for weight in (ours, theirs):
            weight.data -= 1e-3 * (weight.main_grad if weight.grad is None else weight.grad)
            weight.grad = None
    assert_identical(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("kind", "recipe", "caching"),
    [
        ("dense", "delayed", False),
        ("experts", "delayed", True),
        pytest.param("dense", "none", False, marks=pytest.mark.slow),
        pytest.param("dense", "block", True, marks=pytest.mark.slow),
        pytest.param("dense", "delayed", True, marks=pytest.mark.slow),
        pytest.param("experts", "block", False, marks=pytest.mark.slow),
    ],
)
def test_steps_of_two_microbatches_match_eager(device, kind, recipe, caching):
    options = {"params_dtype": BF16, "device": device, "fuse_wgrad_accumulation": caching}
    layer = te.LayerNormMLP(128, 128, **options) if kind == "dense" else te.GroupedLinear(2, 128, 128, **options)
    (layer, eager), rest = with_twin(layer), () if kind == "dense" else (torch.tensor([20, 12], device=device),)
    settings = {"enabled": recipe != "none", "recipe": RECIPES[recipe](), "cache_quantized_params": caching}
    assert te.make_graphed_callables(layer, (100 * noise(device), *rest), 1, **settings) is layer
    assert not any(weight.main_grad.any() for weight in layer.parameters())
    for _ in range(3):
        for first in (True, False):
            x, grad, keywords = noise(device), noise(device), {"is_first_microbatch": first} if caching else {}
            twin = x.detach().requires_grad_()
            got = layer(x, *rest, **keywords)
            with under(recipe):
                want = eager(twin, *rest, **keywords)
            assert_identical(got, want)
            for y in (got, want):
                y.backward(grad)
            assert_identical(x.grad, twin.grad)
        compare_and_update(layer, eager)


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("loads_first", [False, True])
def test_after_a_load_the_first_scales_come_from_the_data(device, caching, loads_first):
    layer, eager = with_twin(te.Linear(128, 128, params_dtype=BF16, device=device))
    settings = {"enabled": True, "recipe": RECIPES["delayed"](), "cache_quantized_params": caching}
    actions = [
        lambda: te.make_graphed_callables(layer, (noise(device),), 1, **settings),
        lambda: [each.load_state_dict(dict(each.named_parameters())) for each in (layer, eager)],
    ]
    for action in actions[:: -1 if loads_first else 1]:
        action()
    for _ in range(2):
        for first in (True, False):
            x, grad, keywords = noise(device), 1e-7 * noise(device), {"is_first_microbatch": first} if caching else {}
            got = layer(x, **keywords)
            with under("delayed"):
                want = eager(x, **keywords)
            torch.autograd.backward([got, want], [grad.detach()] * 2)
        assert layer.weight.grad.any()
        compare_and_update(layer, eager)
    assert "Replay" in got.grad_fn.name()


def test_an_output_outlasts_the_next_call(device):
    x, y = noise(device), noise(device)
    graphed = te.make_graphed_callables(torch.sin, (x,), 1)
    assert_identical([graphed(x), graphed(y)], [x.sin(), y.sin()])


class KeepsItsFlag(torch.nn.Module):
    """As Megatron-Core's layers do."""

    def __init__(self, device):
        super().__init__()
        self.linear, self.first = te.Linear(128, 128, params_dtype=BF16, device=device), True

    def forward(self, x, mask=None):
        y, self.first = self.linear(x, is_first_microbatch=self.first), False
        return y.tanh()


@pytest.mark.parametrize(("caching", "reusing"), [(True, True), (False, False)])
def test_a_pipeline_matches_eager(device, caching, reusing):
    model, eager = with_twin(torch.nn.ModuleList(KeepsItsFlag(device) for _ in range(3)))
    order, chunks, events = [1, 1, 2, -2, 2, -1, -2, 1, -1, 2, -2, -1], [(0, 1), (2,)], []
    slots = [(index, batch) for chunk in chunks for batch in range(3) for index in chunk]
    graphed = te.make_graphed_callables(
        tuple(model),
        [(noise(device),)] * 9,
        num_warmup_iters=1,
        enabled=True,
        recipe=RECIPES["current"](),
        cache_quantized_params=caching,
        _order=order,
        _num_layers_per_chunk=[2, 1],
        _reuse_graph_input_output_buffers=reusing,
        pre_warmup_hook=lambda: events.append(model[0].first),
        post_warmup_hook=lambda: events.append(model[0].first),
    )
    assert events == [True, False]
    graphed = dict(zip(slots, graphed, strict=True))
    for _ in range(2):
        flight = {1: [], 2: []}
        for module in eager:
            module.first = True
        for position, step in enumerate(order):
            if step < 0:
                inputs, outputs = flight[-step].pop(0)
                assert_identical(*outputs)
                torch.autograd.backward(outputs, [noise(device).detach()] * 2)
                assert_identical(*(x.grad for x in inputs))
                continue
            batch, x = order[:position].count(step), noise(device)
            ours, theirs = inputs = x, x.detach().requires_grad_()
            for index in chunks[step - 1]:
                ours = graphed[index, batch](ours, mask=None, is_first_microbatch=batch == 0)
                with under("current"):
                    theirs = eager[index](theirs)
            flight[step].append((inputs, (ours, theirs)))
        compare_and_update(model, eager)


def test_cached_weights_are_not_replayed_after_they_change(device):
    layer, x = te.Linear(128, 128, params_dtype=BF16, device=device), noise(device)
    te.make_graphed_callables(layer, (x,), 1, enabled=True, cache_quantized_params=True)
    layer(x, is_first_microbatch=True).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    got = layer(x, is_first_microbatch=False)
    assert_identical(got, layer(x, is_first_microbatch=True))


def test_functions_keywords_evaluation_and_reset(device):
    layer, other, x = te.Linear(16, 16, device=device), te.Linear(16, 16, device=device), noise(device, 16, 16).float()
    with under("current"):
        hidden = layer(x)
    want = 2 * other(hidden)
    grads = torch.autograd.grad(want.sum(), [layer.weight, other.weight])
    scaled = lambda x, *, factor: (other(x) * factor, None, x.argmax())
    options = {"sample_kwargs": ({}, {"factor": 2.0}), "fp8_enabled": (True, False)}
    del hidden
    want = want.detach()
    layer, scaled = te.make_graphed_callables((layer, scaled), ((x,), (x,)), 1, **options)
    got, nothing, index = scaled(layer(x), factor=2.0)
    got.sum().backward()
    assert_identical((got, layer.weight.grad, other.weight.grad), (want, *grads))
    assert nothing is None and not index.requires_grad
    for call in (lambda: scaled(x, factor=3.0), lambda: layer(x[:1])):
        with pytest.raises(ValueError, match="but the graph was captured for"):
            call()
    assert layer.eval()(x[:1]).shape == (1, 16)
    scaled.reset()
    assert scaled(x[:1], factor=3.0)[0].shape == (1, 16)


@pytest.mark.parametrize("retains", [False, True])
def test_overwritten_activations_are_an_error(device, retains):
    x, overwritten = noise(device), pytest.raises(RuntimeError, match="another replay has overwritten")
    graphed = te.make_graphed_callables(torch.sin, (x,), 1, retain_graph_in_backward=retains)
    earlier, later = graphed(x).sum(), graphed(x).sum()
    later.backward(retain_graph=True)
    if retains:
        later.backward()
        assert_identical(x.grad, 2 * x.cos())
    with overwritten:
        (earlier if retains else later).backward()


def test_calls_that_a_graph_cannot_serve(device):
    layer, x = te.Linear(128, 128, params_dtype=BF16, device=device), noise(device).detach()
    te.make_graphed_callables(layer, (x,), 1, enabled=True, cache_quantized_params=True)
    with pytest.raises(ValueError, match="needs is_first_microbatch=True or False"):
        layer(x)
    with pytest.raises(RuntimeError, match="start each step with is_first_microbatch=True"):
        layer(x, is_first_microbatch=False)
    with pytest.raises(ValueError, match="needs gradients that the graph lacks"):
        layer(noise(device), is_first_microbatch=True)
    layer.weight.data = layer.weight.data.clone()
    with pytest.raises(RuntimeError, match="memory has moved"):
        layer(x, is_first_microbatch=True)


@pytest.mark.gpu
def test_a_dead_graph_is_not_collected_during_a_capture(device):
    def collecting(x):
        if torch.cuda.is_current_stream_capturing():
            gc.collect()
        return 2 * x

    x = noise(device)
    gc.disable()
    try:
        te.make_graphed_callables(te.Linear(128, 128, params_dtype=BF16), (x,))
        assert_identical(te.make_graphed_callables(collecting, (x,))(x), 2 * x)
    finally:
        gc.enable()


def test_the_collector_rests_during_a_capture_and_no_longer(device):
    collecting, x = [], noise(device)
    te.make_graphed_callables(lambda x: collecting.append(gc.isenabled()) or 2 * x, (x,), 1)
    assert collecting == [True, False] and gc.isenabled()


@pytest.mark.gpu
def test_another_thread_may_use_the_gpu_during_a_capture(device):
    event, x = torch.cuda.current_stream().record_event(), noise(device)

    def asking(x):
        with ThreadPoolExecutor(1) as other:
            assert other.submit(event.query).result()
        return 2 * x

    assert_identical(te.make_graphed_callables(asking, (x,), 1)(x), 2 * x)


def test_fused_gradients_raise_their_flag(device):
    layer = with_twin(te.Linear(128, 128, params_dtype=BF16, device=device, fuse_wgrad_accumulation=True))[0]
    layer.weight.grad_added_to_main_grad, x = False, noise(device)
    te.make_graphed_callables(layer, (x,), 1)
    layer.weight.grad_added_to_main_grad = False
    layer(x).sum().backward()
    assert layer.weight.grad_added_to_main_grad and layer.weight.grad is not None
    torch.testing.assert_close(layer.weight.main_grad, x.detach().float().sum(0).expand(128, 128))


@pytest.mark.gpu
def test_a_tracked_stream_advances_as_in_eager(device):
    tracker, x = te.CudaRNGStatesTracker(), noise(device)
    tracker.add("model-parallel-rng", 7)

    def dropout(x):
        with tracker.fork():
            return torch.nn.functional.dropout(x)

    states, graphed = tracker.get_states(), te.make_graphed_callables(dropout, (x,))
    results = []
    for function in (graphed, dropout):
        tracker.set_states(states)
        results.append([function(x).clone() for _ in range(2)])
    assert_identical(*results)
    assert not torch.equal(*results[0])


@pytest.mark.gpu
def test_microbatches_share_their_memory(device):
    def reserved(batches):
        layer, x = torch.nn.Linear(2048, 2048, device=device), torch.ones(4096, 2048, device=device)
        torch.cuda.empty_cache()
        before, options = torch.cuda.memory_reserved(), {"_reuse_graph_input_output_buffers": True}
        graphed = te.make_graphed_callables((layer,), [(x,)] * batches, 1, _order=[1, -1] * batches, **options)
        torch.cuda.empty_cache()
        return graphed, torch.cuda.memory_reserved() - before

    (_, few), (_, many) = kept = reserved(2), reserved(12)
    assert many < 1.5 * few, kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": RECIPES["block"]()}, "would have no effect; pass enabled=True"),
        ({"enabled": True, "fp8_enabled": True}, "pass only enabled"),
        ({"enabled": (True, True)}, "enabled has 2 entries"),
        ({"num_warmup_iters": 0}, "num_warmup_iters=0 must be at least 1"),
        ({"_order": [1, 1, -1, -1]}, "sample_args has 1 entries; pass 2"),
        ({"_order": [-1, 1]}, "backward pass of chunk 1 before its forward"),
        ({"_order": [1, 1, -1]}, "the same number of forward and backward"),
        ({"_order": [1, -1, 1.5]}, "must hold whole chunk numbers"),
        ({"_order": [1, 2, -2, -1]}, "must divide 1 modules among 2 chunks"),
        ({"capture_time_hooks": [None, None]}, "capture_time_hooks has 2 entries"),
        ({"capture_time_hooks": {"forward_hooks": {}}}, "capture_time_hooks is a dict; pass a list"),
        ({"capture_time_hooks": [{"forward": {}}]}, "a key of capture_time_hooks='forward' is unknown"),
        ({}, "no output depends on spare; pass allow_unused_input=True"),
    ],
)
def test_bad_input(device, options, message):
    layer = te.Linear(4, 4, device=device)
    layer.spare = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=message):
        te.make_graphed_callables((layer,), ((torch.ones(4, device=device),),), **options)


@pytest.mark.parametrize("kind", ["module", "function"])
def test_reset_frees_the_graphs_though_an_output_lives(device, kind):
    layer, x = te.Linear(128, 128, params_dtype=BF16, device=device), noise(device)
    want = layer(x).detach()
    graphed = te.make_graphed_callables(layer if kind == "module" else layer.forward, (x,), 1)
    y = graphed(x)
    passes = y.grad_fn.passes
    held = [*map(weakref.ref, (passes.forward.recording, passes.backward.recording, *passes.inputs, *passes.outputs))]
    graphed.reset()
    graphed.reset()
    assert not any(reference() is not None for reference in held)
    with pytest.raises(RuntimeError, match=r"reset\(\) has freed the graph"):
        y.sum().backward()
    assert_identical([y, graphed(x)], [want, want])


def test_a_module_keeps_a_reset_of_its_own(device):
    own, plain, x = torch.nn.Tanh(), torch.nn.Tanh(), noise(device)
    own.reset = lambda: "its own"
    for _ in range(2):  # the second capture takes over the methods of the first
        te.make_graphed_callables((own, plain), ((x,), (x,)), 1)
        assert own.reset() == "its own" and "Replay" in own(x).grad_fn.name()
        for reset in (own.forward.reset, plain.reset):
            reset()
        assert "Tanh" in own(x).grad_fn.name() and "Tanh" in plain(x).grad_fn.name()


def test_capture_time_hooks_run_outside_the_graphs_and_never_on_replay(device):
    events, runs, x = [], torch.zeros((), device=device), noise(device)

    class Noting(torch.nn.Module):
        def forward(self, x):
            events.append("forward")
            y = x.sin()
            y.register_hook(lambda grad: events.append("backward"))
            return y

    def hook(key):
        return lambda module: events.append((key, module)) or runs.add_(1).grad

    keys, noting = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"), Noting()
    hooks = [None, {key: {0: hook(key)} for key in keys}]
    first, second = te.make_graphed_callables((torch.cos, noting), ((x,), (x,)), 2, capture_time_hooks=hooks)
    second(first(x)).sum().backward()
    before, after, before_backward, after_backward = ((key, noting) for key in keys)
    assert events == [before, "forward", after, before_backward, "backward", after_backward] * 3
    assert runs == 12


@pytest.mark.parametrize(
    ("table", "kind", "message"),
    [
        ({"backward_hooks": {0: lambda module: 1}}, RuntimeError, "backward_hooks in capture_time_hooks returned a"),
        ({"forward_hooks": [print]}, TypeError, "pass a dict of functions"),
        (print, TypeError, "pass None, or a dict"),
    ],
)
def test_bad_hooks(device, table, kind, message):
    with pytest.raises(kind, match=message):
        te.make_graphed_callables(torch.sin, (noise(device),), 1, capture_time_hooks=[table])


@pytest.mark.parametrize(
    ("kind", "recipe", "fused"),
    [
        ("dense", "none", False),
        ("dense", "delayed", True),
        ("experts", "current", True),
        pytest.param("dense", "mxfp8", False, marks=pytest.mark.slow),
        pytest.param("experts", "block", False, marks=pytest.mark.slow),
    ],
)
def test_delayed_weight_gradients_outlast_later_replays(device, kind, recipe, fused):
    options = {"params_dtype": BF16, "device": device, "fuse_wgrad_accumulation": fused, "delay_wgrad_compute": True}
    layer = te.LayerNormMLP(128, 128, **options) if kind == "dense" else te.GroupedLinear(2, 128, 128, **options)
    (layer, eager), rest = with_twin(layer), () if kind == "dense" else (torch.tensor([20, 12], device=device),)
    settings, hooked = {"enabled": recipe != "none", "recipe": RECIPES[recipe](), "cache_quantized_params": fused}, []
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: hooked.append(True))
    te.make_graphed_callables(layer, (noise(device), *rest), 1, **settings)
    layer.backward_dw()
    assert not hooked  # the capture has left nothing
    for _ in range(2):
        for first in (True, False):
            x, grad, keywords = noise(device), noise(device), {"is_first_microbatch": first} if fused else {}
            got = layer(x, *rest, **keywords)
            with under(recipe):
                want = eager(x, *rest, **keywords)
            torch.autograd.backward([got, want], [grad.detach()] * 2)
        assert "Replay" in got.grad_fn.name()
        assert all(weight.grad is None for weight in layer.parameters() if weight.ndim == 2)
        for each in (layer, eager) * 2:
            each.backward_dw()
        assert all((w.main_grad if fused else w.grad).any() for w in layer.parameters() if w.ndim == 2)
        compare_and_update(layer, eager)
    assert len(hooked) == 4


@pytest.mark.parametrize("together", [True, False], ids=["one graph", "two graphs"])
def test_a_weight_that_only_one_of_its_layers_delays(device, together):
    options = {"params_dtype": BF16, "device": device, "fuse_wgrad_accumulation": True, "bias": False}
    layers = torch.nn.ModuleList(
        [te.Linear(128, 128, delay_wgrad_compute=delays, **options) for delays in (True, False)]
    )
    layers[1].weight = layers[0].weight
    (layers, eager), x = with_twin(layers), noise(device)

    def chained(first, second):
        return lambda x, is_first_microbatch: second(
            first(x, is_first_microbatch=is_first_microbatch), is_first_microbatch=is_first_microbatch
        )

    if together:
        graphed = te.make_graphed_callables(chained(*layers), (x,), 1, cache_quantized_params=True)
    else:
        graphed = chained(*te.make_graphed_callables(tuple(layers), ((x,), (x,)), 1, cache_quantized_params=True))
    for first in (True, False, True):
        for call, (delaying, _) in (graphed, layers), (chained(*eager), eager):
            call(x, is_first_microbatch=first).square().sum().backward()
            delaying.backward_dw()
        assert_identical(layers[0].weight.main_grad, eager[0].weight.main_grad)
    if not together:
        late = graphed(x, is_first_microbatch=True)
        with torch.no_grad():
            layers[0].weight.add_(0)  # so that a later microbatch runs eagerly
        layers[0](x, is_first_microbatch=False).sum().backward()
        layers[0].backward_dw()
        with pytest.raises(RuntimeError, match="would overwrite a gradient"):
            late.sum().backward()


@pytest.mark.parametrize("form", ["module", "function", "pipeline"])
def test_every_result_has_backward_dw(device, form):
    options = {"params_dtype": BF16, "device": device, "delay_wgrad_compute": True}
    (model, eager), x = with_twin(torch.nn.Sequential(*(te.Linear(128, 128, **options) for _ in "ab"))), noise(device)
    if form == "pipeline":
        settings = {"_order": [1, -1, -1.5], "_reuse_graph_input_output_buffers": True}
        (graphed,) = te.make_graphed_callables((model,), ((x,),), 1, **settings)
    else:
        graphed = te.make_graphed_callables(model if form == "module" else model.forward, (x,), 1)
    for _ in range(2):  # a replay, whose gradients outlast the graphs, and then an eager call
        for each in (graphed, eager):
            each(x).square().sum().backward()
        graphed.reset()
        for each in (graphed, *eager):
            each.backward_dw()
        assert all(layer.weight.grad.any() for layer in model)
        compare_and_update(model, eager)


def test_ddp_refuses_a_graph_that_delays_its_gradients(device, monkeypatch):
    layer, x = te.Linear(128, 128, params_dtype=BF16, device=device, delay_wgrad_compute=True), noise(device)
    te.make_graphed_callables(layer, (x,), 1)
    monkeypatch.setattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", layer)
    with pytest.raises(RuntimeError, match="DDP would miss the gradients"):
        layer(x)
