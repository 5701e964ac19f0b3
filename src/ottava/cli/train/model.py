"""The model of `ottava train`: Llama-style, on bytes."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ottava.pytorch as te
from ottava.cli.options import Preset
from ottava.cli.train.mesh import IGNORED, Mesh


class ExpertLayer(nn.Module):
    """A transformer layer whose MLP is a mixture of experts. It also returns their load-balancing loss."""

    def __init__(self, preset: Preset, attention: dict[str, Any], shared: dict[str, Any], ep_group: Any) -> None:
        super().__init__()
        self.attention = te.MultiheadAttention(
            preset.hidden, preset.heads, input_layernorm=True, qkv_format="bshd", **attention, **shared
        )
        self.norm = te.RMSNorm(preset.hidden, device=shared["device"])
        self.moe = te.MoE(preset.hidden, preset.ffn, preset.experts, topk=2, ep_group=ep_group, **shared)

    def forward(self, x: Tensor, rotary_pos_emb: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.attention(x, rotary_pos_emb=rotary_pos_emb)
        mixed, imbalance = self.moe(self.norm(x))
        return x + mixed, imbalance


def _layer(preset: Preset, device: torch.device, mesh: Mesh) -> nn.Module:
    std = (0.4 / preset.hidden) ** 0.5
    attention: dict[str, Any] = {
        "num_gqa_groups": preset.heads // 2,
        "attention_dropout": 0.0,
        "fuse_qkv_params": True,
        "normalization": "RMSNorm",
        "tp_group": mesh.groups.get("tp"),
        "set_parallel_mode": True,
        "sequence_parallel": True,
    }
    shared: dict[str, Any] = {
        "init_method": functools.partial(nn.init.normal_, std=std),
        "output_layer_init_method": functools.partial(nn.init.normal_, std=std / (2 * preset.layers) ** 0.5),
        "bias": False,
        "device": device,
    }
    if preset.experts:
        return ExpertLayer(preset, attention, shared, mesh.groups.get("ep"))
    options: dict[str, Any] = {"hidden_dropout": 0.0, "activation": "swiglu", "attn_input_format": "bshd"}
    return te.TransformerLayer(preset.hidden, preset.ffn, preset.heads, **options, **attention, **shared)


class ByteModel(nn.Module):
    """The embedding and the output head stay in high precision."""

    def __init__(self, preset: Preset, device: torch.device, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.embedding = nn.Embedding(256, preset.hidden, device=device)
        self.rope = te.RotaryPositionEmbedding(preset.hidden // preset.heads).to(device)
        self.layers = nn.ModuleList(_layer(preset, device, mesh) for _ in range(preset.layers))
        self.norm = te.RMSNorm(preset.hidden, device=device)
        self.head = nn.Linear(preset.hidden, 256, bias=False, device=device)
        for module in self.modules():
            if isinstance(module, te.DotProductAttention):
                module.set_context_parallel_group(mesh.groups.get("cp"))

    def forward(self, windows: Tensor) -> Tensor:
        """This rank's part of the mean loss, in nats, of predicting each byte from those before it.

        Its gradient also balances the experts, if there are any. Its value does not, so that all presets compare.
        """
        inputs, targets = self.mesh.share(windows)
        x, angles, imbalances = self.embedding(inputs), self.rope(windows.shape[1] - 1), []
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=angles)
            if isinstance(layer, ExpertLayer):
                x, imbalance = x
                imbalances.append((imbalance - imbalance.detach()) / self.mesh.size)
        logits = self.head(self.norm(x)).float().flatten(0, 1)
        total = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum")
        return sum(imbalances, total / windows[:, 1:].numel())


def build(preset: Preset, device: torch.device, mesh: Mesh) -> ByteModel:
    """This rank's part of the model that one process would have drawn."""
    whole = ByteModel(preset, device, Mesh())
    if mesh.size == 1:
        return whole
    mesh.take_parts(part := ByteModel(preset, device, mesh), whole)
    return part
