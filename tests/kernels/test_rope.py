"""Rotary embeddings, on both backends, against the formula in float64."""

import pytest
import torch
from support.common import kernel_error

import ottava
from ottava.pytorch.attention.rope import RotaryPositionEmbedding, apply_fused_qkv_rotary_pos_emb, apply_rotary_pos_emb


@pytest.fixture(params=["triton", "reference"])
def device(request, device):
    if request.param == "triton" and device.type == "cpu":
        from support import interpreter

        interpreter.install(request.getfixturevalue("monkeypatch"))
    with ottava.force(rope=request.param, rope_grad=request.param):
        yield device


def rotated(x, angles, interleaved=False):
    """`angles` broadcasts against `x`, but for its width."""
    head, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    if interleaved:
        turned = torch.stack((-head[..., 1::2], head[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head.chunk(2, -1)[1], head.chunk(2, -1)[0]), -1)
    return torch.cat((head * angles.double().cos() + turned * angles.double().sin(), rest), -1)


def check(ours, exact, x):
    x, wide = x.requires_grad_(), x.detach().double().requires_grad_()
    got, want = ours(x), exact(wide)
    grad = torch.randn_like(got)
    got.backward(grad)
    want.backward(grad.double())
    assert kernel_error(got, want) < 1e-6 and kernel_error(x.grad, wide.grad) < 1e-6


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [12, 20])
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
def test_dense(device, layout, width, interleaved):
    table = torch.randn(9, 1, 1, width, device=device)  # the two members of a pair need not share an angle
    angles = table[:5] if layout == "sbhd" else table[:3].transpose(0, 1)
    x = torch.randn(3, 5, 3, 40, device=device)[..., ::2].transpose(0, 1)
    ours = lambda x: apply_rotary_pos_emb(x, table, layout, interleaved=interleaved)
    check(ours, lambda x: rotated(x, angles, interleaved), x)


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({"start_positions": [2, 0]}, [[2, 0], [3, 1], [4, 2], [5, 3]]),
        ({"cp_size": 2, "cp_rank": 0}, [[0, 0], [1, 1], [6, 6], [7, 7]]),
        ({"tensor_format": "thd", "cu_seqlens": [0, 3, 3, 5], "start_positions": [1, 9, 4]}, [1, 2, 3, 4, 5]),
        ({"tensor_format": "thd", "cu_seqlens": [0, 8, 12], "cp_size": 2, "cp_rank": 1}, [2, 3, 4, 5, 1, 2]),
    ],
)
def test_positions(device, options, positions):
    table, positions = RotaryPositionEmbedding(8).to(device)(8), torch.tensor(positions, device=device)
    options = {
        k: torch.tensor(v, device=device, dtype=torch.int32) if isinstance(v, list) else v for k, v in options.items()
    }
    x = torch.randn(*positions.shape, 2, 8, device=device)
    check(lambda x: apply_rotary_pos_emb(x, table, **options), lambda x: rotated(x, table[:, 0][positions]), x)


@pytest.mark.parametrize("shared", [False, True])
def test_fused_qkv(device, shared):
    q_table, k_table = torch.randn(2, 4, 1, 1, 16, device=device)
    k_table = q_table if shared else k_table

    def exact(qkv):
        q, k, v = qkv.split([48, 16, 16], -1)
        return torch.cat((rotated(q.reshape(4, 2, 6, 16), q_table), rotated(k, k_table), v), 2)

    ours = lambda qkv: torch.cat(apply_fused_qkv_rotary_pos_emb(qkv, q_table, k_table, [48, 16, 16]), 2)
    check(ours, exact, torch.randn(4, 2, 2, 80, device=device))
