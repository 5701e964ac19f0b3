"""Depths 2 and 3 of `convert`: what a transformers model gets besides its linears."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from ottava.integrations.records import Conversion, Request, Verdict
from ottava.integrations.transformers import attention, blocks, experts, head, releases
from ottava.integrations.transformers.experts import is_experts
from ottava.pytorch.tools.conversion import size_obstacle


def judge_experts(module: nn.Module, min_features: int) -> Verdict:
    if obstacle := experts.obstacle(module):
        return Verdict(type(module).__name__, obstacle)
    sizes = experts.features(module)
    description = f"{type(module).__name__}, {sizes.experts} of {sizes.hidden} to {sizes.ffn}"
    return Verdict(description, size_obstacle(sizes.hidden, sizes.ffn, min_features))


def adopt_parts(model: nn.Module, request: Request, quantized: dict[nn.Module, str], report: Conversion) -> None:
    """Depth 2: experts, attention and the loss. `quantized` names the modules that are to take the recipe."""
    for name, module in model.named_modules():
        if is_experts(module) and module not in request.skipped and experts.obstacle(module) is None:
            experts.adopt(module, name)  # those that are too small to quantize still gain from the grouped GEMMs
            report.fused[name] = "both GEMMs of all experts as one chain"
    for name, inner in _outermost_models(model):
        prefix = f"{name}: " if name else ""
        _note(report, f"{prefix}attention", "Ottava's kernels", attention.adopt(inner, request.recipe, request.skipped))
        if (output := inner.get_output_embeddings()) is not None:
            obstacle = _adopt_head(inner, output, request, quantized)
            _note(report, f"{prefix}loss", "with the head, never holding all logits", obstacle)


def _adopt_head(
    model: PreTrainedModel, output: nn.Module, request: Request, quantized: dict[nn.Module, str]
) -> str | None:
    if request.plain_logits or output in request.skipped:
        head.release(model)
        return "plain_logits=True" if request.plain_logits else "the head is in skip"
    return head.adopt(model, quantized)


def adopt_blocks(model: nn.Module, request: Request, report: Conversion) -> None:
    """Depth 3, once the linears are ours."""
    known = {name: (module, kind) for name, module in model.named_modules() if (kind := blocks.kind_of(module))}
    obstacle = releases.too_new() if known else "Ottava does not know this family's, so they call their children"
    if request.depth == 3 and obstacle is not None:
        report.unfused["decoder layers"] = obstacle
    obstacles = {}
    for name, (module, kind) in reversed(known.items()):  # children first
        if request.depth < 3 or obstacle is not None or module in request.skipped:
            blocks.release(module)
        else:
            obstacles[name] = blocks.adopt(module, kind)
    for name, reason in reversed(obstacles.items()):
        _note(report, name, known[name][1].fused, reason)


def release(model: nn.Module) -> None:
    """Back to depth 1. Experts stay ours, as linears do."""
    attention.release(model)
    head.release(model)
    for module in model.modules():
        blocks.release(module)


def _note(report: Conversion, part: str, fused: str | None, obstacle: str | None) -> None:
    if obstacle is not None:
        report.unfused[part] = obstacle
    elif fused is not None:
        report.fused[part] = fused


def _outermost_models(module: nn.Module, name: str = "") -> Iterator[tuple[str, PreTrainedModel]]:
    if isinstance(module, PreTrainedModel):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _outermost_models(child, f"{name}.{child_name}".lstrip("."))
