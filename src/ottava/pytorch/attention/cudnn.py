"""cuDNN's attention, two ways: torch's own op for the plain cases, and `nvidia-cudnn-frontend` for the rest."""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common import cudnn
from ottava.common.attention import FAR, KEYS, QUERIES, Band, Problem
from ottava.common.hardware import Hardware
from ottava.kernels.attention.records import Call, Grads, Result, empty_grads, empty_result
from ottava.pytorch.runtime import internals, tape

_HEADS_SECOND = {"bshd": ((0, 2, 1, 3), (0, 2, 1, 3)), "sbhd": ((1, 2, 0, 3), (2, 0, 1, 3))}  # there, and back
# Whose tokens each tensor of a graph has: q, k, v, out and lse; or q, k, v, out, grad, lse, dq, dk and dv.
_FORWARD_SIDES = QUERIES, KEYS, KEYS, QUERIES, QUERIES
_BACKWARD_SIDES = QUERIES, KEYS, KEYS, QUERIES, QUERIES, QUERIES, QUERIES, KEYS, KEYS


def op_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := cudnn.declines(problem, hardware) or problem.lacks():
        return reason
    if problem.storage != "dense" or problem.band.windowed or problem.shifted:
        return "takes no lengths, window or bottom-right mask"
    if max(problem.dims) > 128 and hardware.capability != 90:
        return "takes heads of more than 128 on SM90 only"
    return None


def op_forward(call: Call) -> Result:
    q, k, v, plan = call.q, call.k, call.v, call.plan
    there, back = _HEADS_SECOND[plan.layout]
    out, lse, *_ = internals.cudnn_attention()(
        q.permute(there), k.permute(there), v.permute(there), None, True, 0.0, plan.band.bounded, scale=plan.scale
    )
    return Result(out.permute(back).contiguous(), lse.flatten(2))


def op_backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    (there, back), plan = _HEADS_SECOND[call.plan.layout], call.plan
    seed = grad.new_empty((), dtype=torch.int64)  # the op wants one, but reads it only for dropout
    tensors = [x.permute(there) for x in (grad.contiguous(), call.q, call.k, call.v, result.out)]
    dq, dk, dv = internals.cudnn_attention_backward()(
        *tensors, result.lse[..., None], seed, seed, None, None, None, *call.longest, 0.0, plan.band.bounded,
        scale=plan.scale,
    )  # fmt: skip
    return Grads(dq.permute(back).contiguous(), dk.permute(back).contiguous(), dv.permute(back).contiguous())


def frontend_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := cudnn.frontend_declines(problem, hardware) or problem.lacks():
        return reason
    if problem.storage == "packed" and problem.backward and hardware.capability // 10 == 12:
        return "reads no packed log-sum-exps on SM12x"
    return "would read the padding of a batch" if problem.storage == "padded" else None


class _Operand(NamedTuple):
    """A tensor of a graph, as `[batch, heads, tokens, dim]`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def frontend_forward(call: Call) -> Result:
    call, result = _unfused(call), empty_result(call, blank=call.sequences is not None)
    lse = call.in_layout(result.lse)
    stats = lse.contiguous() if call.sequences is not None else lse  # packed statistics have the tokens first
    _execute(call, [call.q, call.k, call.v, result.out, stats[..., None]], _FORWARD_SIDES)
    if stats is not lse:
        lse.copy_(stats)
    return result


def frontend_backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    call = _unfused(call)
    grads, lse = empty_grads(call, for_bias, blank=call.sequences is not None), call.in_layout(result.lse)
    stats = (lse.contiguous() if call.sequences is not None else lse)[..., None]
    inputs = [call.q, call.k, call.v, result.out, grad.contiguous(), stats]
    _execute(call, [*inputs, grads.q, grads.k, grads.v], _BACKWARD_SIDES)
    return grads


def _unfused(call: Call) -> Call:
    """The call with contiguous heads if it is packed: cuDNN 9.19 is wrong there on views of one projection."""
    if call.sequences is None:
        return call
    return call._replace(q=call.q.contiguous(), k=call.k.contiguous(), v=call.v.contiguous())


def _bucket(size: int) -> int:
    """`size` rounded up to a power of two, so that packed calls share graphs, which are slow to build."""
    return max(64, 1 << (size - 1).bit_length())


def _execute(call: Call, tensors: list[Tensor], sides: tuple[int, ...]) -> None:
    """Run cuDNN's graph on `tensors`: its inputs, then the outputs that it fills."""
    tape.abandon()
    device, buffers, operands, totals = call.q.device, list(tensors), [], None
    if call.table is None:
        views = [call.by_sequence(x).transpose(1, 2) for x in buffers]
        strides = [(*x.stride()[:3], 1) for x in views]
        operands = [_Operand(tuple(x.shape), stride, x.dtype) for x, stride in zip(views, strides)]
    else:
        count = len(call.table)
        # The first four fields of `Span` as rows: the even ones are each side's starts, and the odd ones its lengths.
        spans = call.table.new_zeros(4, _bucket(count) + 4)  # empty sequences fill the batch, and follow the last
        spans[:, :count] = call.table[:, :4].T
        spans[::2, count:] = (call.table[-1, 0:4:2] + call.table[-1, 1:4:2])[:, None]
        starts, offsets = spans[::2].long(), {}
        for x, side in zip(tensors, sides):
            shape = _bucket(count), x.shape[1], _bucket(call.longest[side]), x.shape[2]
            operands.append(_Operand(shape, (shape[2] * x.stride(0), x.stride(1), x.stride(0), 1), x.dtype))
            if (side, x.stride(0)) not in offsets:
                offsets[side, x.stride(0)] = starts[side] * x.stride(0)
            buffers.append(offsets[side, x.stride(0)])
        buffers += spans[1::2].unbind()
        totals = _bucket(len(call.q)), _bucket(len(call.k))
    with torch.cuda.device(device):
        graph, handle = _graph(tuple(operands), totals, call.plan.band, call.plan.scale, device), _handle(device)
        _frontend().set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
        graph.execute({uid: x.data_ptr() for uid, x in enumerate(buffers, 1)}, workspace, handle=handle)


@functools.cache
def _frontend() -> Any:
    """Torch loads its cuDNN first, and the frontend finds that copy. A second one in the process would break both."""
    ours, frontend = torch.backends.cudnn.version(), importlib.import_module("cudnn")
    if frontend.backend_version() != ours:
        raise RuntimeError(
            f"nvidia-cudnn-frontend loaded cuDNN {frontend.backend_version()} beside torch's {ours}; "
            "take the other off LD_LIBRARY_PATH, or set NVTE_FUSED_ATTN=0"
        )
    return frontend


@functools.cache
def _handle(device: torch.device) -> Any:
    return _frontend().create_handle()


@functools.lru_cache(256)
def _graph(
    operands: tuple[_Operand, ...], totals: tuple[int, int] | None, band: Band, scale: float, device: torch.device
) -> Any:
    """Forward for five operands, backward for nine. `totals` are the tokens of each side, if they are packed.

    Tensors are numbered from 1: the operands, then their offsets, then the lengths of the two sides.
    """
    api, count, batch = _frontend(), len(operands), operands[0].shape[0]
    kinds = api.data_type
    dtypes = {torch.bfloat16: kinds.BFLOAT16, torch.float16: kinds.HALF, torch.float32: kinds.FLOAT}
    graph = api.pygraph(
        io_data_type=dtypes[operands[0].dtype],
        intermediate_data_type=kinds.FLOAT,
        compute_data_type=kinds.FLOAT,
        handle=_handle(device),
    )

    def vector(uid: int, length: int, kind: Any) -> Any:
        return graph.tensor(dim=[length, 1, 1, 1], stride=[1, 1, 1, 1], data_type=kind).set_uid(uid)

    def place(uid: int, tensor: Any = None) -> Any:
        shape, strides, dtype = operands[uid - 1]
        if tensor is None:
            tensor = graph.tensor(dim=list(shape), stride=list(strides), data_type=dtypes[dtype])
        else:
            tensor.set_output(True).set_dim(list(shape)).set_stride(list(strides)).set_data_type(dtypes[dtype])
        if totals is not None:
            tensor.set_ragged_offset(vector(count + uid, batch + 1, kinds.INT64))
        return tensor.set_uid(uid)

    options = {"attn_scale": scale, **_band_options(band, api)}
    if totals is not None:
        queries, keys = (vector(2 * count + side, batch, kinds.INT32) for side in (1, 2))
        options |= {"use_padding_mask": True, "seq_len_q": queries, "seq_len_kv": keys}
    if count == len(_FORWARD_SIDES):
        outputs = graph.sdpa(*map(place, range(1, 4)), generate_stats=True, **options)
    else:
        options |= dict(zip(("max_total_seq_len_q", "max_total_seq_len_kv"), totals or ()))
        outputs = graph.sdpa_backward(*map(place, range(1, 7)), **options)
    for uid, tensor in enumerate(outputs, count - len(outputs) + 1):
        place(uid, tensor)
    graph.build([api.heur_mode.A, api.heur_mode.FALLBACK])
    return graph


def _band_options(band: Band, api: Any) -> dict[str, Any]:
    """`band` as arguments of `graph.sdpa`. cuDNN's left bound counts the diagonal itself."""
    corner = api.diagonal_alignment.BOTTOM_RIGHT if band.bottom_right else api.diagonal_alignment.TOP_LEFT
    left = {"diagonal_band_left_bound": band.behind + 1} if band.behind < FAR else {}
    right = {"diagonal_band_right_bound": band.ahead} if band.ahead < FAR else {}
    return {"diagonal_alignment": corner, **left, **right} if band.bounded else {}
