"""The optimizers against torch's, in FP64."""

import copy
import random
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.common import assert_identical, error
from support.programs import python
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import ottava
import ottava.pytorch as te
from ottava.pytorch import optimizers
from ottava.pytorch.functional.adam import with_remainder
from ottava.pytorch.optimizers import FusedAdam, FusedSGD, multi_tensor_applier

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = [(3, 5), (0,), (), (8192 + 2048 + 7,), (2048,)]
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


def parameters(device, dtype=FP32, shapes=SHAPES):
    return [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def exact(params):
    return [torch.nn.Parameter(param.detach().double().cpu()) for param in params]


def train(*pairs, steps=3):
    """Give each `(optimizer, parameters)` the same gradients."""
    for _ in range(steps):
        grads = [torch.randn(param.shape).bfloat16() for param in pairs[0][1]]
        for optimizer, params in pairs:
            for param, grad in zip(params, grads):
                param.grad = grad.to(param.device, param.dtype)
            optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def masters(optimizer, params):
    stored = [optimizer.get_unscaled_state(param, "master_param") for param in params]
    return [with_remainder(p, s) if s.dtype == torch.int16 else s for p, s in zip(params, stored)]


@pytest.fixture(params=["triton", "reference"])
def backend(request, kernel_device):
    with ottava.force(adam="reference") if request.param == "reference" else ottava.force(), ottava.explain() as report:
        yield kernel_device
    assert report.backends("adam") == {request.param}


@pytest.mark.parametrize("options", [{}, {"adam_w_mode": False}, {"capturable": True}], ids=str)
def test_adam(backend, options):
    params = parameters(backend)
    twins = exact(params)
    kind = torch.optim.AdamW if options.get("adam_w_mode", True) else torch.optim.Adam
    optimizer = FusedAdam(params, **SETTINGS, **options)
    train((optimizer, params), (kind(twins, **SETTINGS), twins))
    assert error(flat(params), flat(twins)) < 2e-7
    assert optimizer.param_groups[0]["step"] == 3


@pytest.mark.parametrize(("dtype", "remainders"), [(BF16, False), (BF16, True), (FP16, False)])
def test_masters_keep_what_parameters_round_away(backend, dtype, remainders):
    params = parameters(backend, dtype)
    twins = exact(params)
    optimizer = FusedAdam(params, **SETTINGS, master_weights=True, store_param_remainders=remainders)
    train((optimizer, params), (torch.optim.AdamW(twins, **SETTINGS), twins))
    master = flat(masters(optimizer, params))
    assert error(master, flat(twins)) < 2e-7
    assert_identical((flat(params) - master).abs(), (master.to(dtype) - master).abs())  # nearest, whichever way ties go
    assert optimizer.state[params[0]]["master_param"].dtype == (torch.int16 if remainders else FP32)


def test_random_views_of_one_buffer(kernel_device):
    """Any sizes and alignments, more tensors than one table holds, and nothing written between them."""
    rng = random.Random(0)
    sizes = [rng.choice([0, 1, 2, 31]) for _ in range(600)]
    buffer = torch.randn(sum(sizes), device=kernel_device)
    before, parts = buffer.clone(), buffer.split(sizes)
    params = [torch.nn.Parameter(part) for index, part in enumerate(parts[::2]) if index % 8 == 0 or not len(part)]
    params += [torch.nn.Parameter(torch.empty(0, device=kernel_device)) for _ in range(160)]
    rng.shuffle(params)
    twins = exact(params)
    train((FusedAdam(params, **SETTINGS), params), (torch.optim.AdamW(twins, **SETTINGS), twins), steps=1)
    assert len(params) > 256
    assert error(flat(params), flat(twins)) < 2e-7
    assert (buffer != before).sum() == len(flat(params))


def test_a_step_notices_what_changed_since_the_last(kernel_device):
    params = parameters(kernel_device, shapes=[(4, 4), (4, 4)])
    twins = exact(params)
    pairs = (FusedAdam(params, **SETTINGS), params), (torch.optim.AdamW(twins, **SETTINGS), twins)
    train(*pairs, steps=1)
    for param, twin in zip(params, twins):
        param.data, twin.grad = param.data.clone(), twin.grad.T
        param.grad = param.grad.T if param is params[1] else param.grad.T.contiguous()
    for optimizer, _ in pairs:
        optimizer.step()
    assert error(flat(params), flat(twins)) < 2e-7


def test_strided_parameters_say_why_they_are_slow(kernel_device):
    params = [torch.nn.Parameter(torch.randn(4, 6, device=kernel_device).T)]
    twins = exact(params)
    with ottava.explain() as report:
        train((FusedAdam(params, **SETTINGS), params), (torch.optim.AdamW(twins, **SETTINGS), twins))
    assert "not triton: needs contiguous tensors" in str(report)
    assert error(params[0], twins[0]) < 2e-7


@pytest.mark.parametrize(("dtype", "bound"), [(BF16, 2**-8), (FP16, 2**-11), (torch.uint8, 2**-4)])
def test_narrow_moments(device, dtype, bound):
    """Gradients of 1e-6 have squares far below FP16's range. The updates are off by no more than one rounding."""
    params = parameters(device, shapes=[(64, 32)])
    twins, start = exact(params), params[0].detach().clone()
    optimizer = FusedAdam(params, eps=1e-12, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)
    reference = torch.optim.Adam(twins, eps=1e-12)
    for _ in range(4):
        params[0].grad = torch.randn_like(params[0]) * 1e-6
        twins[0].grad = params[0].grad.double().cpu()
        optimizer.step(), reference.step()
    assert optimizer.state[params[0]]["exp_avg"].itemsize == dtype.itemsize
    assert error(params[0] - start, twins[0] - start.cpu()) < bound


def test_an_fp8_second_moment_never_flushes_to_zero(device):
    (param,) = parameters(device, shapes=[(2,)])
    optimizer, start = FusedAdam([param], exp_avg_sq_dtype=torch.uint8), param.detach().clone()
    for grad in [1.0, 1e-4], [0.0, 0.0]:
        param.grad = torch.tensor(grad, device=device)
        optimizer.step()
    assert (param - start).abs().max() < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"master_weights": True, "capturable": True},
        {"master_weights": True, "store_param_remainders": True, "exp_avg_dtype": BF16},
        {"master_weights": True, "master_weight_dtype": FP16, "exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": FP16},
    ],
)
def test_adam_resumes_bit_for_bit(device, options, tmp_path):
    params = parameters(device, BF16)
    optimizer = FusedAdam(params, **SETTINGS, **options)
    train((optimizer, params))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    resumed = copy.deepcopy(params)
    loaded, twin = FusedAdam(resumed, **options), copy.deepcopy(optimizer)
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", map_location="cpu"))
    train((optimizer, params), (loaded, resumed), (twin, twin.param_groups[0]["params"]))
    assert_identical(resumed, params)
    assert_identical(twin.param_groups[0]["params"], params)
    assert_identical(loaded.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_refused_state_dict_changes_nothing(device):
    params = parameters(device)
    optimizer, other = FusedAdam(params), FusedAdam(params, lr=1.0, master_weights=True)
    train((optimizer, params), (other, params))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="'master_param' is no state of this optimizer"):
        optimizer.load_state_dict(other.state_dict())
    assert_identical(optimizer.state_dict(), before)


def test_decoupled_gradients(device):
    (param,) = parameters(device, BF16, [(8,)])
    optimizer, start = FusedAdam([param], master_weights=True, use_decoupled_grad=True), param.detach().float()
    param.decoupled_grad = torch.ones(8, device=device)
    optimizer.step()
    optimizer.zero_grad()
    torch.testing.assert_close(masters(optimizer, [param])[0], start - 1e-3)
    assert param.decoupled_grad is None
    param.decoupled_grad = torch.ones(7, device=device)
    with pytest.raises(ValueError, match=r"are \(7,\) on .* give them one shape and device"):
        optimizer.step()
    assert optimizer.param_groups[0]["step"] == 1


def test_a_loss_scaler_skips_on_the_device(backend):
    params = parameters(backend, shapes=[(5,)])
    twins = exact(params)
    optimizer, reference = FusedAdam(params, **SETTINGS, capturable=True), torch.optim.AdamW(twins, **SETTINGS)
    scaler = torch.amp.GradScaler(backend.type)
    for factor in (torch.inf, 1e-6, torch.nan, 2e-6):
        optimizer.zero_grad()
        scaler.scale(params[0].sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor < 1:
            twins[0].grad = torch.full_like(twins[0], factor)
            reference.step()
            assert error(params[0].grad, twins[0].grad) < 2e-7
    assert optimizer.param_groups[0]["step"] == 2
    assert error(params[0], twins[0]) < 2e-7


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"master_weights": True, "exp_avg_dtype": FP16}])
def test_a_loss_scaler_leaves_unscaled_gradients(backend, options):
    (param,) = parameters(backend, FP16, shapes=[(5,)])  # on a GPU, torch's scaler takes no BF16
    optimizer, scaler = FusedAdam([param], capturable=True, **options), torch.amp.GradScaler(backend.type, 1024)
    scaler.scale(param.float().sum() * 3).backward()
    assert (param.grad == 3 * 1024).all()
    scaler.step(optimizer)
    assert (param.grad == 3).all()


@pytest.mark.parametrize("capturable", [False, True])
def test_empty_groups_count_the_steps_that_others_take(device, capturable):
    params = parameters(device, shapes=[(5,)])
    optimizer = FusedAdam([{"params": []}, {"params": params}, {"params": []}], capturable=capturable)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(params[0].sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert [int(group["step"]) for group in optimizer.state_dict()["param_groups"]] == [2, 2, 2]


@pytest.mark.parametrize(("dtype", "remainders"), [(BF16, False), (BF16, True), (FP16, False), (FP32, False)])
def test_masters_give_way_only_where_a_parameter_was_written(backend, dtype, remainders):
    (param,) = parameters(backend, dtype, [(2000,)])
    optimizer = FusedAdam([param], master_weights=True, store_param_remainders=remainders)
    train((optimizer, [param]), steps=1)
    (before,), written = masters(optimizer, [param]), torch.randn(1000).to(backend, dtype) * 100
    before, written[::2] = before.clone(), 0
    param.data[:1000] = written
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    (after,) = masters(optimizer, [param])
    assert_identical(param.data[:1000], written)
    assert_identical(after[1000:], before[1000:])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_decoupled_gradients_resume_from_a_distributed_checkpoint(device, tmp_path):
    def build():
        layer = torch.nn.Linear(4, 4, device=device, dtype=BF16)
        groups = [{"params": [param]} for param in layer.parameters()]
        return layer, FusedAdam(groups, master_weights=True, use_decoupled_grad=True)

    old, new = build(), build()
    for param in old[0].parameters():
        param.decoupled_grad = torch.randn_like(param, dtype=FP32)
    old[1].step(), old[1].step()
    dcp.save(get_optimizer_state_dict(*old), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(state := get_optimizer_state_dict(*new), checkpoint_id=tmp_path, no_dist=True)
    set_optimizer_state_dict(*new, state)
    assert_identical(new[1].state_dict(), old[1].state_dict())


def test_a_step_invalidates_graphs_that_saved_the_parameter(kernel_device):
    (param,) = parameters(kernel_device, shapes=[(4,)])
    loss = param.square().sum()
    train((FusedAdam([param]), [param]), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_adam_in_a_cuda_graph(device):
    params = parameters(device, BF16)
    twins = copy.deepcopy(params)
    optimizer, eager = (FusedAdam(p, **SETTINGS, capturable=True, master_weights=True) for p in (params, twins))
    train((optimizer, params), (eager, twins), steps=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for lr in (0.1, 0.02):
        for each in (optimizer, eager):
            each.param_groups[0]["lr"].fill_(lr)
        graph.replay()
        eager.step()
    assert_identical(params, twins)


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.9, "nesterov": True}])
@pytest.mark.parametrize(("dtype", "bound"), [(FP32, 2e-7), (BF16, 2**-7)])
def test_sgd(device, options, dtype, bound):
    params = [*parameters(device, dtype), torch.nn.Parameter(torch.randn(40, 60).to(device, dtype).T)]
    twins, options = exact(params), options | {"lr": 0.1, "weight_decay": 0.1}
    with ottava.explain() as report:
        train((FusedSGD(params, **options), params), (torch.optim.SGD(twins, **options), twins))
    assert report.backends("sgd") == ({"torch", "reference"} if device.type == "cuda" else {"reference"})
    assert error(flat(params), flat(twins)) < bound


def apply(name, lists, *args, flag=0):
    flag = torch.tensor([flag], dtype=torch.int32, device=lists[0][0].device)
    return multi_tensor_applier(getattr(optimizers, f"multi_tensor_{name}"), flag, lists, *args), flag.item()


@pytest.mark.parametrize("skip", [0, 1])
def test_multi_tensor_sgd_decays_after_momentum(device, skip):
    grad, param, buffer = (torch.randn(9, device=device) for _ in range(3))
    rounded, momentum = param.half(), 0.9 * buffer.double() + 0.5 * grad.half().double()
    want = (param.clone(), buffer.clone()) if skip else (param - 0.1 * (momentum + 0.2 * param), momentum)
    apply("sgd", [[grad.half()], [param], [buffer], [rounded]], 0.2, 0.9, 0.0, 0.1, False, False, True, 0.5, flag=skip)
    assert max(error(param, want[0]), error(buffer, want[1])) < 2e-7
    assert_identical(rounded, param.half())


def test_scale_and_norms(device):
    xs = [torch.randn(shape, device=device) * 1e6 for shape in SHAPES]
    ys, half = [torch.empty_like(x, dtype=FP16) for x in xs], torch.tensor([0.5], device=device)
    assert apply("scale", [xs, ys], 2.0**-20) == (None, 0)
    assert_identical(ys, [(x * 2.0**-20).half() for x in xs])
    want = [y * 0.25 for y in ys]
    apply("scale_tensor", [ys, ys], half), apply("scale", [ys, ys], 0.5)
    torch.testing.assert_close(ys, want)
    (total, each), flag = apply("unscale_l2norm", [xs], half, True)
    assert error(total, flat(xs).double().norm().view(1) / 2) < 1e-6 and not flag
    assert error(each, torch.stack([x.double().norm() / 2 for x in xs])) < 1e-6
    for bad in (torch.inf, torch.nan):
        xs[3][77] = bad
        assert apply("scale", [xs, ys], 1.0)[1] == apply("l2norm", [xs], False)[1] == 1


def test_multi_tensor_adam_writes_fp8(device):
    master, grad = torch.randn(4, 24, device=device), torch.randn(4, 24, device=device)
    codes, want = torch.zeros_like(master, dtype=torch.uint8), master - 0.1 * grad.sign()
    scale, amax, inverse = (torch.tensor([value], device=device) for value in (4.0, 0.0, 0.0))
    tensors = grad, codes, torch.zeros_like(grad), torch.zeros_like(grad), master, scale, amax, inverse
    arguments = [[t] for t in tensors], 0.1, 0.9, 0.999, 0.0, 1, 1, 1, 0.0, te.DType.kFloat8E4M3
    apply("adam_fp8", *arguments, flag=1)
    assert not codes.any() and not amax.any()
    apply("adam_fp8", *arguments)
    assert error(master, want) < 2e-7
    assert_identical(codes, (master * 4).to(torch.float8_e4m3fn).view(torch.uint8))
    assert (amax.item(), inverse.item()) == (master.abs().max().item(), 0.25)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: FusedAdam(p, lr=-1.0), "lr=-1.0 must be a number of at least 0"),
        (lambda p: FusedAdam(p, betas=(0.9, 1.0)), r"betas=\(0.9, 1.0\)"),
        (lambda p: FusedAdam(p, exp_avg_dtype=torch.int8), "exp_avg_dtype=torch.int8"),
        (lambda p: FusedSGD(p, 0.1, nesterov=True), "needs momentum"),
        (lambda p: apply("scale", [p, p[:1]], 2.0), r"lengths \[5, 1\]; pass 2 of one length"),
        (lambda p: apply("scale", [p, p[::-1]], 2.0), "index 0 are .* one shape and device"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(parameters(device))


@pytest.mark.parametrize("sm", [90, pytest.param(80, marks=pytest.mark.slow)])
def test_the_kernel_compiles_with_vector_loads(sm):
    pytest.importorskip("triton")
    python("-P", __file__, sm)


if __name__ == "__main__":
    from support.offline import compiling

    with compiling(int(sys.argv[1])) as built:
        for options in {}, {"master_weights": True}, {"master_weights": True, "store_param_remainders": True}:
            weights = parameters("meta", BF16)
            adam = FusedAdam(weights, **options, capturable=len(options) == 1)
            adam.found_inf = adam.grad_scale = torch.empty((), device="meta") if adam.capturable else None
            train((adam, weights), steps=1)
    print(*built, sep="\n")
    assert [kernel.name for kernel in built] == ["write_kernel"] + ["adam_kernel"] * 3
    assert all(kernel.stack == 0 and "ld.global.v4" in kernel.asm["ptx"] for kernel in built[1:])
    assert all(kernel.shared < 1024 for kernel in built)  # no tile changes its layout
