"""Channels between operations, also where users' fusions take in some of their ends."""

import copy
import itertools
import random

import pytest
import torch
from support.common import assert_identical

from ottava.pytorch import ops


def source(name, public=True):
    return ops.MakeExtraOutput().set_extra_output_channel(0, name, output_to_caller=public)


def add(name):
    return ops.AddExtraInput().set_extra_input_channel(0, name)


def test_one_output_feeds_many_inputs_and_the_caller(device):
    model = ops.Sequential(source("x"), ops.SReLU(), add("x"), ops.AddExtraInput(), ops.ConstantScale(3), add("x"))
    x, other = (torch.randn(4, 8, device=device, requires_grad=True) for _ in range(2))
    y, again = model(x, other)
    got, want = y * again, (3 * (x.relu().square() + x + other) + x) * x
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), (x, other))) for out in (got, want)])


def test_hiding_rebinding_and_unbinding():
    one = torch.ones(1)
    assert ops.Sequential(source("x", False), add("x"))(one).item() == 2
    assert ops.Sequential(source("unread", False))(one).item() == 1
    renamed = source("old", False).set_extra_output_channel(0, "new")
    assert [y.item() for y in ops.Sequential(renamed, add("old").set_extra_input_channel(0, "new"))(one)] == [2, 1]
    unbound = source("x", False).set_extra_output_channel(0, None, output_to_caller=False)
    model = ops.Sequential(unbound, add("x").set_extra_input_channel(0, None))
    assert [y.item() for y in model(one, 10 * one)] == [11, 1]


def test_names_are_local_to_a_run_and_to_a_nested_sequential():
    inner = ops.Sequential(source("x", False), ops.AddExtraInput(), add("x"))
    model = ops.Sequential(source("x"), add("x"), inner, source("x", False), ops.ConstantScale(2), add("x"))
    assert (inner.num_extra_inputs, inner.num_extra_outputs) == (1, 0)
    torch.compiler.reset()
    for run in (copy.deepcopy(model), torch.compile(model, fullgraph=True, backend="eager")):
        assert [y.item() for y in run(*torch.tensor([1.0, 10.0]))] == [42, 1]


@torch._dynamo.config.patch(error_on_recompile=True)
def test_an_eager_call_does_not_outdate_a_compiled_graph():
    model, one = ops.Sequential(source("x", False), add("x")), torch.ones(1)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert [run(one).item() for run in (compiled, model, compiled)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.AddExtraInput().set_extra_input_channel(1, "x"), IndexError, "index=1"),
        (lambda: ops.MakeExtraOutput().set_extra_output_channel(-1, "x"), IndexError, "index=-1"),
        (lambda: add(""), ValueError, "channel=''"),
        (lambda: source(3), ValueError, "channel=3"),
        (lambda: source("x", 0), TypeError, "output_to_caller=0"),
        (lambda: ops.Sequential(source("x"), source("x"))(torch.ones(1)), ValueError, "two producers"),
        (lambda: ops.Sequential(add("x"), source("x"))(torch.ones(1)), ValueError, "no earlier operation"),
        (lambda: ops.Sequential(source("x"), torch.nn.ReLU(), add("x"))(torch.ones(1)), ValueError, "no ordinary"),
        (lambda: ops.Sequential(source("x"), add("x"))(*torch.ones(2, 1)), TypeError, "pass the 0"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("wrap", [lambda op: op, ops.Sequential])
def test_a_run_fixes_the_channels(wrap):
    producer, consumer = ops.MakeExtraOutput(), ops.AddExtraInput()
    wrap(consumer)(*wrap(producer)(torch.ones(1)))
    for bind in (producer.set_extra_output_channel, consumer.set_extra_input_channel):
        with pytest.raises(RuntimeError, match="already run"):
            bind(0, "x")


class Joined(ops.FusedOperation):
    """Any run of sources, adds and scales. It routes the channels that start inside it, and leaves out `omits`."""

    def __init__(self, basic_ops, omits=()):
        super().__init__(basic_ops)
        self.omits = omits

    def fuser_forward(self, basic_op_ctxs, input_, *, basic_op_extra_inputs, **_):
        sent, outputs = {}, [()] * len(self.basic_ops)
        for index, (op, extras) in enumerate(zip(self.basic_ops, basic_op_extra_inputs)):
            if isinstance(op, ops.MakeExtraOutput):
                sent[op.label], outputs[index] = input_, (None if op.label in self.omits else input_,)
            elif isinstance(op, ops.AddExtraInput):
                assert (extras[0] is None) == (op.label in sent)
                input_ = input_ + sent.get(op.label, extras[0])
            else:
                input_ = input_ * op.scale
        return input_, outputs

    def fuser_backward(self, basic_op_ctxs, grad_output, *, basic_op_grad_extra_outputs):
        own = {op.label: 0 for op in self.basic_ops if isinstance(op, ops.MakeExtraOutput)}
        grads = [()] * len(self.basic_ops)
        for index, op in reversed(list(enumerate(self.basic_ops))):
            if isinstance(op, ops.MakeExtraOutput):
                (outer,) = basic_op_grad_extra_outputs[index]
                grad_output = grad_output + own[op.label] + (0 if outer is None else outer)
            elif isinstance(op, ops.AddExtraInput) and op.label in own:
                own[op.label], grads[index] = own[op.label] + grad_output, (None,)
            elif isinstance(op, ops.AddExtraInput):
                grads[index] = (grad_output,)
            else:
                grad_output = grad_output * op.scale
        return grad_output, [()] * len(self.basic_ops), grads


def labelled(make, name, *args):
    op = make(name, *args)
    op.label = name
    return op


def random_runs(rng, found):
    """`found` cut at random, with each longer run joined."""
    cuts = [0, *[cut for cut in range(1, len(found)) if rng.random() < 0.4], len(found)]
    return [found[a] if b == a + 1 else Joined(found[a:b]) for a, b in itertools.pairwise(cuts)]


@pytest.mark.parametrize("seed", range(40))
def test_random_wiring_under_random_fusions(seed):
    """The passes group the operations differently, or the groups are children. All numbers are exact."""
    rng, found, public = random.Random(seed), [], {}
    for index in range(8):
        kind = rng.choice(["source", "add", "add", "scale"])
        if kind == "source":
            public[f"c{index}"] = rng.random() < 0.5
            found.append(labelled(source, f"c{index}", public[f"c{index}"]))
        else:
            name = rng.choice([None, *public, *public])
            found.append(labelled(add, name) if kind == "add" else ops.ConstantScale(index + 2))
    count = 1 + sum(isinstance(op, ops.AddExtraInput) and op.label is None for op in found)
    leaves = [torch.tensor([float(rng.randrange(9))], dtype=torch.float64, requires_grad=True) for _ in range(count)]

    def formula(x, *extras):
        sent, extras = {}, iter(extras)
        for op in found:
            if isinstance(op, ops.MakeExtraOutput):
                sent[op.label] = x
            else:
                x = x * op.scale if isinstance(op, ops.ConstantScale) else x + sent.get(op.label or "", 0)
                x = x + next(extras) if isinstance(op, ops.AddExtraInput) and op.label is None else x
        return x, *[tensor for name, tensor in sent.items() if public[name]]

    def results(function):
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return outputs, torch.autograd.grad(sum(y * (2 + index) for index, y in enumerate(outputs)), leaves)

    assert_identical(results(ops.Sequential(*random_runs(rng, found))), results(formula))
    for register in (ops.register_forward_fusion, ops.register_backward_fusion):
        register(lambda found, recipe: random_runs(rng, found))
        assert_identical(results(ops.Sequential(*found)), results(formula))


@pytest.mark.parametrize("case", ["hidden", "public", "read later", "read later in the node"])
def test_only_a_hidden_output_that_stays_inside_may_be_omitted(case):
    found = [labelled(source, "x", case == "public"), ops.ConstantScale(3), labelled(add, "x")]
    model = ops.Sequential(*found, labelled(add, "x") if "later" in case else ops.ConstantScale(1))
    ops.register_forward_fusion(lambda found, recipe: [Joined(found[:3], omits={"x"}), found[3]])
    if "node" in case:
        ops.register_backward_fusion(lambda found, recipe: [Joined(found)])
    x = torch.ones(1, requires_grad=True)
    if case == "hidden":
        assert (y := model(x)).item() == 4 and torch.autograd.grad(y, x)[0].item() == 4
    else:
        with pytest.raises(RuntimeError, match="None for the extra output of channel 'x'"):
            model(x)
