"""`convert`: low precision, and our kernels, for a model that was not written for them."""

import importlib
from types import ModuleType

from torch import nn

from ottava.common.recipe import RECIPES, Recipe
from ottava.integrations.records import Conversion, Request, Verdict
from ottava.pytorch.runtime.checks import check_choice, check_sizes
from ottava.pytorch.scaling.autocast import checked_recipe, get_default_recipe
from ottava.pytorch.tools import conversion, survey
from ottava.pytorch.tools.conversion import report_lines
from ottava.pytorch.tools.precision import Selection, selected
from ottava.pytorch.tools.prepare import bind, takes_recipe
from ottava.pytorch.tools.survey import is_linear

MIN_FEATURES = 128  # a narrower GEMM gains less from quantization than its casts cost
_MODELS = "transformers.models.", "transformers.modeling_utils"


def convert(
    model: nn.Module,
    recipe: Recipe | str | None = None,
    skip: Selection = (),
    *,
    min_features: int | None = None,
    depth: int = 3,
    quantize_head: bool = False,
    plain_logits: bool = False,
    gather_fp8: bool = False,
) -> Conversion:
    """Make `model` run on Ottava's kernels under `recipe`, in place and with no `autocast`. Returns a report.

    `recipe` is a recipe, a name such as "block" or "bf16", or None for the default one. `depth` says how far to go:

    1. The linears of any model. Ottava's own layers, and those converted earlier, are bound to the recipe.
    2. In a transformers model, also attention, experts, and the head with its loss, unless `plain_logits`.
    3. In the families that Ottava knows, also whole decoder layers.

    In high precision stay whatever `skip` selects, routers, adapters, layers with under `min_features` inputs or
    outputs, and the output head, unless `quantize_head`.

    The model may be sharded before or after. With `gather_fp8`, FSDP2 gathers the linears' codes where it can.
    """
    recipe = _recipe(recipe)
    min_features = (1 if recipe is None else MIN_FEATURES) if min_features is None else min_features
    check_sizes(min_features=min_features)
    check_choice("depth", depth, (1, 2, 3))
    conversion.check_gathering(model, gather_fp8)
    skipped = selected(model, "skip", skip)
    ruled_out = survey.ruled_out(model, keeps_head=not quantize_head) | dict.fromkeys(skipped, "in skip")
    request, report = Request(recipe, depth, skipped, plain_logits), Conversion(recipe)
    integration = _transformers_integration(model, depth, report)

    chosen: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if integration is not None and integration.is_experts(module):
            verdict = integration.judge_experts(module, min_features)
        elif is_linear(module) or takes_recipe(module) or survey.holds_matrices(module):
            verdict = _judge(module, min_features)
        else:
            continue
        if reason := ruled_out.get(module) or verdict.obstacle:
            report.left[name] = reason
        else:
            report.converted[name], chosen[name] = verdict.description, module
    if not chosen:
        raise ValueError("\n".join(["model has no linear layer that can be converted", *report_lines(report.left)]))

    if integration is not None:
        integration.adopt_parts(model, request, set(chosen.values()), report)
    for name, module in chosen.items():
        if not takes_recipe(module):
            conversion.adopt_linear(module, name)
        bind(module, recipe)
    for name in report.left:
        if takes_recipe(module := model.get_submodule(name)):
            bind(module, None)
    conversion.close_fast_paths(model)
    conversion.set_gathering(model, recipe if gather_fp8 else None)
    if integration is not None:
        integration.adopt_blocks(model, request, report)
    report.share = _share_of_work(model, set(chosen.values()))
    return report


def _recipe(recipe: Recipe | str | None) -> Recipe | None:
    """None for "bf16"."""
    if isinstance(recipe, str):
        check_choice("recipe", recipe, RECIPES)
        return RECIPES[recipe]()
    recipe = get_default_recipe() if recipe is None else checked_recipe(recipe)
    if not recipe.custom():
        recipe.plan()  # a setting may have become invalid since the recipe was made
    return recipe


def _judge(module: nn.Module, min_features: int) -> Verdict:
    obstacle = None if takes_recipe(module) else conversion.obstacle(module, min_features)
    if obstacle is not None or not is_linear(module):
        return Verdict(f"Ottava's {type(module).__name__}", obstacle)
    return Verdict("{}, {} to {}".format(type(module).__name__, *conversion.features(module)), None)


def _transformers_integration(model: nn.Module, depth: int, report: Conversion) -> ModuleType | None:
    """The code for depths 2 and 3, if `model` has a part for it. Only then is transformers imported."""
    kinds = {base for kind in {type(module) for module in model.modules()} for base in kind.__mro__}
    if depth == 1 or not any(kind.__module__.startswith(_MODELS) for kind in kinds):
        return None
    from ottava.integrations.transformers import releases

    if reason := releases.too_old():
        report.unfused[""] = reason
        return None
    return importlib.import_module("ottava.integrations.transformers.model")


def _share_of_work(model: nn.Module, converted: set[nn.Module]) -> float:
    work = survey.work_per_token(model)
    return sum(work.get(module, 0) for module in converted) / (sum(work.values()) or 1)
