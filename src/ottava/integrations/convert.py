"""`convert`: low precision, and our kernels, for a model that was not written for them."""

import importlib
import warnings
from types import ModuleType

from torch import nn

from ottava.common.recipe import RECIPES, CustomRecipe, DelayedScaling, Recipe
from ottava.integrations.records import Conversion, Request, Verdict
from ottava.pytorch.attention.precision import precision_of
from ottava.pytorch.linear.state import LayerState, state_of
from ottava.pytorch.runtime.checks import check_choice, check_sizes
from ottava.pytorch.scaling.autocast import checked_recipe, get_default_recipe
from ottava.pytorch.tools import conversion, fitting, frozen, survey
from ottava.pytorch.tools.adoption import Adopted
from ottava.pytorch.tools.conversion import report_lines
from ottava.pytorch.tools.precision import Selection, selected
from ottava.pytorch.tools.prepare import bind, takes_recipe
from ottava.pytorch.tools.survey import is_linear

MIN_FEATURES = 128  # a narrower GEMM gains less from quantization than its casts cost
_MODELS = "transformers.models.", "transformers.modeling_utils"
_INTEGRATION = "ottava.integrations.transformers.model"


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
    frozen_fp8: bool = False,
    keep_casts: bool = False,
) -> Conversion:
    """Make `model` run on Ottava's kernels under `recipe`, in place and with no `autocast`. Returns a report.

    `recipe` is a recipe, a name such as "block" or "bf16", or None for the default one. `depth` says how far to go:

    1. The linears of any model. Ottava's own layers, and those converted earlier, are bound to the recipe.
    2. In a transformers model, also attention, experts, and the head with its loss, unless `plain_logits`.
    3. In the families that Ottava knows, also whole decoder layers.

    In high precision stay whatever `skip` selects, routers, adapters, layers with under `min_features` inputs or
    outputs, and the output head, unless `quantize_head`.

    The model may be sharded before or after. With `gather_fp8`, FSDP2 gathers the linears' codes where it can.

    Weights from an FP8 checkpoint keep their codes: the recipe is fitted to them. With `frozen_fp8`, weights that do
    not require a gradient are stored as codes, and the default recipe is "block".

    With `keep_casts`, layers that train keep their weights' casts until the weights change. That spends memory to
    spare later microbatches the casts.
    """
    any_recipe = recipe is None and not frozen_fp8
    recipe = _recipe("block" if frozen_fp8 and recipe is None else recipe)
    if frozen_fp8:
        frozen.check_recipe(recipe)
    min_features = (1 if recipe is None else MIN_FEATURES) if min_features is None else min_features
    check_sizes(min_features=min_features)
    check_choice("depth", depth, (1, 2, 3))
    skipped = selected(model, "skip", skip)
    conversion.check_gathering(model, gather_fp8)
    unpacked = _unpack_quantized(model, keeps_codes=frozen_fp8)
    ruled_out = survey.ruled_out(model, keeps_head=not quantize_head) | dict.fromkeys(skipped, "in skip")
    report = Conversion(recipe)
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
    if frozen_fp8:
        frozen.check_some_are_frozen(chosen.values())
    if recipe is not None and (any_recipe or recipe.float8_block_scaling()):
        recipe = report.recipe = fitting.fitted(recipe, fitting.samples_of(chosen), any_recipe)
        _warn_of_new_rounding(recipe, {name: module for name, module in chosen.items() if module in unpacked})
    request = Request(recipe, depth, skipped, plain_logits)
    asked = _ask_factory(recipe, chosen, integration) if isinstance(recipe, CustomRecipe) else {}

    if integration is not None:
        integration.adopt_parts(model, request, {module: name for name, module in chosen.items()}, report)
    elif depth == 1 and any(map(_is_taken_deeper, model.modules())):
        importlib.import_module(_INTEGRATION).release(model)
    for name, module in chosen.items():
        if not takes_recipe(module):
            conversion.adopt_linear(module, name)
        if module in asked and (state := state_of(module)) is not None:
            state.take_answers(asked[module])
        bind(module, recipe, keep_casts)
    for name in report.left:
        if takes_recipe(module := model.get_submodule(name)):
            bind(module, None)
        elif is_linear(module) and module in ruled_out and isinstance(recipe, DelayedScaling):
            conversion.accept_stored_scales(module)
    for name, obstacle in frozen.store(model, chosen if frozen_fp8 else {}).items():
        report.frozen[name] = "stored in FP8" if obstacle is None else f"not stored in FP8: {obstacle}"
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


def _ask_factory(
    recipe: CustomRecipe, chosen: dict[str, nn.Module], integration: ModuleType | None
) -> dict[nn.Module, LayerState]:
    """States that hold the factory's answers for these layers. If it raises, no layer has changed yet."""
    states: dict[nn.Module, LayerState] = {}
    for name, module in chosen.items():
        state = state_of(module)
        if integration is not None and integration.is_experts(module) and not isinstance(module, Adopted):
            state = integration.experts.new_state(module, name)
        elif not takes_recipe(module):
            state = LayerState(name)
        if state is not None:  # attention has none
            state.ask(recipe)
            states[module] = state
    return states


def _warn_of_new_rounding(recipe: Recipe, unpacked: dict[str, nn.Module]) -> None:
    """Not all of these layers need pass: alone, one that shares its scale with others does not give its codes back."""
    decoded = {name: layer for name, layer in unpacked.items() if not frozen.is_stored(layer)}
    samples = fitting.samples_of(decoded)
    if 2 * fitting.reproduced(recipe, samples) < len(samples):
        name = type(recipe).__name__
        warnings.warn(f"{name} rounds the checkpoint's weights again; pass the recipe of its format", stacklevel=3)


def _judge(module: nn.Module, min_features: int) -> Verdict:
    obstacle = None if takes_recipe(module) else conversion.obstacle(module, min_features)
    if obstacle is not None or not is_linear(module):
        return Verdict(f"Ottava's {type(module).__name__}", obstacle)
    return Verdict("{}, {} to {}".format(type(module).__name__, *conversion.features(module)), None)


def _has_transformers(model: nn.Module) -> bool:
    kinds = {base for kind in {type(module) for module in model.modules()} for base in kind.__mro__}
    return any(kind.__module__.startswith(_MODELS) for kind in kinds)


def _unpack_quantized(model: nn.Module, keeps_codes: bool) -> set[nn.Module]:
    """The layers that transformers had built for a quantized checkpoint, which are now ordinary ones."""
    if not _has_transformers(model):
        return set()
    from ottava.integrations.transformers import quantized

    return quantized.unpack(model, keeps_codes)


def _transformers_integration(model: nn.Module, depth: int, report: Conversion) -> ModuleType | None:
    """The code for depths 2 and 3, if `model` has a part for it. Only then is transformers imported."""
    if depth == 1 or not _has_transformers(model):
        return None
    from ottava.integrations.transformers import releases

    if reason := releases.too_old():
        report.unfused[""] = reason
        return None
    return importlib.import_module(_INTEGRATION)


def _is_taken_deeper(module: nn.Module) -> bool:
    """Whether an earlier `convert` has taken this module over at depth 2 or 3."""
    if isinstance(module, Adopted):
        return not isinstance(module, conversion.ConvertedLinear)
    return precision_of(module) is not None and not takes_recipe(module)


def _share_of_work(model: nn.Module, converted: set[nn.Module]) -> float:
    work = survey.work_per_token(model)
    return sum(work.get(module, 0) for module in converted) / (sum(work.values()) or 1)
