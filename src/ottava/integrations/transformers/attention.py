"""Our attention core behind transformers' `AttentionInterface`, and `adopt`, which switches a model to it."""

import ast
import copy
import functools
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ottava.common.attention import FAR, AttentionPlan, Band
from ottava.common.recipe import Recipe
from ottava.integrations.hook import NAME
from ottava.integrations.transformers import masks
from ottava.integrations.transformers.masks import Mask
from ottava.integrations.transformers.packing import Documents
from ottava.kernels.attention.records import Call, Terms
from ottava.pytorch.attention import core
from ottava.pytorch.attention.arguments import broadcastable
from ottava.pytorch.attention.precision import ATTRIBUTE, Precision, precision_of
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import FLOATS, autocast_dtype
from ottava.pytorch.tools.adoption import original_class, written_in

# Arguments by which some models change what attention computes. Models also pass on whatever their callers gave them,
# so a name that is merely unknown cannot be refused.
_REFUSED = ("indices", "block_indices", "sinks", "head_mask", "cache")
# Beside the parameters of `forward`. The core takes its determinism from torch, and masks bring the positions.
_UNDERSTOOD = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids", "deterministic")
_REPLACEABLE = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d")
_REPLACED = "_ottava_replaced"  # a module's attribute, for the implementation that `adopt` took out of its config


def forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Heads `[batch, heads, tokens, dim]` to the output `[batch, tokens, heads, dim]`, and the weights if asked.

    As in eager attention, a mask says it all. `is_causal` and `sliding_window` speak only where there is none.
    """
    for name in _REFUSED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} passes `{name}`, which attn_implementation="ottava" does not implement; '
                'use "sdpa" or "eager"'
            )
    q, k, v = _heads(query, key, value)
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    mask, bias = _mask_and_bias(attention_mask, q, keys, causal, sliding_window)
    documents = Documents.given(kwargs)
    if documents is not None and not _has(mask, documents):
        if not causal:  # a model may hand the bounds of its text to its image encoder too
            whole = documents.keys.offsets[-1] == batch * keys
            internals.assert_on_device(
                whole, "cu_seq_lens_k does not end at the number of keys; is it another layer's?"
            )
        mask = mask.in_documents(documents)
    if position_bias is not None:
        position_bias = broadcastable("position_bias", position_bias, (batch, heads, queries, keys), q)
        bias = position_bias if bias is None else bias + position_bias
    if bias is not None and mask.sequences is not None:  # the core would index the bias from each sequence's start
        mask = Mask(mask.shape, mask.dtype, mask.device, Band(), None, None, mask.hidden_scores())

    layout = "bshd" if mask.documents is None else "thd"
    scale = dim**-0.5 if scaling is None else float(scaling)
    precision = precision_of(module)
    fp8 = None if precision is None else precision.resolve()
    plan = AttentionPlan(layout, mask.band, scale, float(softcap or 0), float(dropout), fp8=fp8)
    seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=q.device) if dropout else None
    sinks = None if s_aux is None else broadcastable("s_aux", s_aux.flatten(), (heads,), q)
    wants_weights = output_attentions or (isinstance(attention_mask, Mask) and attention_mask.wants_weights)
    weights = _weights(q, k, plan, mask, bias, sinks) if wants_weights else None
    if layout == "thd":
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out: Any = core.run(Call(q, k, v, plan, mask.sequences, Terms(bias, mask.hidden, None, seed)), sinks)
    return out.view(batch, queries, heads, v.shape[-1]), weights


def _heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views `[batch, tokens, heads, dim]`. Under `torch.autocast` they are cast as torch's own attention would."""
    if dtype := autocast_dtype(query):
        query, key, value = (x.to(dtype) for x in (query, key, value))
    if query.dtype not in FLOATS or not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}; "
            'attn_implementation="ottava" takes one of float32, bfloat16 and float16'
        )
    if key.shape[0] != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    if query.shape[1] % key.shape[1] or key.shape[:3] != value.shape[:3] or query.shape[3] != key.shape[3]:
        raise ValueError(
            f"query, key and value have the shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}; "
            "pass [batch, heads, tokens, dim], with a whole number of query heads for each key head"
        )
    return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)


def _mask_and_bias(
    given: Mask | Tensor | None, q: Tensor, keys: int, causal: bool, window: int | None
) -> tuple[Mask, Tensor | None]:
    """`attention_mask` as a `Mask` of this call's shape, and what it adds to the scores besides."""
    batch, queries, heads, _ = q.shape
    shape = batch, 1, queries, keys
    if isinstance(given, Mask):
        if given.shape == shape:
            return (given if given.device == q.device else given.to(q.device)), None
        given = given.additive()  # it may still broadcast
    if given is None:
        reach = FAR if window is None else window - 1
        band = Band(reach, 0 if causal else reach, bottom_right=not causal)
        if queries == 1:  # as with `sdpa`, one query is the last of its sequence, and several are the first
            band = Band(band.behind, band.ahead, True)
        return Mask(shape, q.dtype, q.device, band), None
    if isinstance(given, Tensor) and given.ndim == 2:
        raise ValueError(f"attention_mask has shape {tuple(given.shape)}; pass (batch, heads or 1, queries, keys)")
    boolean = isinstance(given, Tensor) and given.dtype == torch.bool
    term = broadcastable("attention_mask", given, (batch, heads, queries, keys), q, boolean)
    return Mask(shape, q.dtype, q.device, Band(), None, None, ~term if boolean else None), None if boolean else term


def _has(mask: Mask, documents: Documents) -> bool:
    return mask.documents is not None and mask.documents.queries.bounds is documents.queries.bounds


def _weights(
    q: Tensor, k: Tensor, plan: AttentionPlan, mask: Mask, bias: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """The probabilities before dropout, `[batch, heads, queries, keys]`. No kernel holds them, so they cost extra."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).float() * plan.scale
    if plan.softcap:
        scores = (scores / plan.softcap).tanh() * plan.softcap
    hidden = mask.hidden_scores()
    scores = (scores if bias is None else scores + bias).masked_fill(hidden, torch.finfo(torch.float32).min)
    if sinks is not None:
        scores = torch.cat((scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)), dim=3)
    return scores.softmax(3)[..., : k.shape[1]].masked_fill(hidden, 0).to(q.dtype)


def adopt(model: PreTrainedModel, recipe: Recipe | None = None, skipped: Collection[nn.Module] = ()) -> str | None:
    """Switch `model` to our attention. Returns None, or a sentence that says which parts were left, and why.

    It follows `recipe`, `prepare` and `autocast` as `DotProductAttention` does. In `skipped` modules it is never FP8.
    """
    if model.base_model is not model:  # a bare one may lie inside a model with a head, which must share its config
        own_configs(model)
    layers = list(_attention_layers(model, model))
    # A config chooses for all the layers that read it, so one that must be left holds the others back.
    obstacles = {id(layer.config): why for layer, owner in layers if (why := _obstacle(layer, owner))}
    for layer, owner in layers:
        if id(layer.config) not in obstacles:
            for module in (owner, layer):
                if id(module.config) not in obstacles:
                    _choose_ours(module)
            vars(layer)[ATTRIBUTE] = None if layer in skipped else Precision(recipe)
            masks.watch(owner)
    for module in model.modules():  # the trunk of a multimodal model makes the masks for the language model inside it
        is_trunk = isinstance(module, PreTrainedModel) and module.base_model is module
        if is_trunk and any(ATTRIBUTE in vars(inner) for inner in module.modules()):
            masks.watch(module)
    if layers and not obstacles and model._can_set_attn_implementation():
        _choose_ours(model)
    apart = [f"{name} does not use transformers' attention interface" for name in _attention_apart(model)]
    if not layers and not apart:
        return f"no layer of {type(model).__name__} uses transformers' attention interface"
    return "; ".join(dict.fromkeys([*obstacles.values(), *apart])) or None


def _choose_ours(module: Any) -> None:
    if module.config._attn_implementation != NAME:
        vars(module)[_REPLACED] = module.config._attn_implementation
        module.config._attn_implementation_internal = NAME  # the property would set the sub-configs too


def release(model: Any) -> None:
    """Undo `adopt`."""
    for module in model.modules():
        if _uses_interface(module):
            vars(module).pop(ATTRIBUTE, None)
        if _REPLACED in vars(module):
            replaced = vars(module).pop(_REPLACED)
            if module.config._attn_implementation == NAME:
                module.config._attn_implementation_internal = replaced


def _attention_layers(module: nn.Module, owner: PreTrainedModel) -> Iterator[tuple[Any, PreTrainedModel]]:
    """Each module that calls the attention interface, and the innermost model around it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    if _uses_interface(module):
        yield module, owner
    for child in module.children():
        yield from _attention_layers(child, owner)


def _uses_interface(module: nn.Module) -> bool:
    if isinstance(module, PreTrainedModel):  # it looks functions up only to check their names
        return False
    return isinstance(getattr(module, "config", None), PreTrainedConfig) and bool(_callers(original_class(module)))


def _attention_apart(module: nn.Module) -> list[str]:
    """The outermost classes in `module` that are named for attention, but compute it themselves."""
    name = type(module).__name__
    if name.endswith("Attention") and not any(map(_uses_interface, module.modules())):
        return [name]
    return [name for child in module.children() for name in _attention_apart(child)]


@functools.cache
def _callers(kind: type) -> list[Any]:
    """The methods of a class that look an attention function up."""
    methods = [inspect.unwrap(value) for _, value in inspect.getmembers_static(kind, inspect.isfunction)]
    return [method for method in methods if "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names]


def _obstacle(layer: Any, owner: PreTrainedModel) -> str | None:
    """Why this attention layer must keep its implementation, or None."""
    chosen, name = layer.config._attn_implementation or "eager", type(layer).__name__
    if chosen == NAME:
        return None
    if not _REPLACEABLE.fullmatch(chosen):
        return f"{name} keeps the attn_implementation={chosen!r} that it was given"
    if chosen != "eager" and not written_in(ALL_ATTENTION_FUNCTIONS[chosen], "transformers"):
        return f"{name} keeps {chosen!r}, for which another package has registered its own function"
    if not (owner._supports_sdpa or owner._supports_flash_attn):
        return f"{type(owner).__name__} is written for eager attention alone"
    if layer.config.output_attentions:
        return f"{name} stays eager, since transformers cannot save output_attentions=True with anything else"
    if any(parameter.dtype == torch.float64 for parameter in layer.parameters()):
        return f"{name} is in float64"
    return _foreign_use(original_class(layer))


@functools.cache
def _foreign_use(kind: type) -> str | None:
    """What the source of an attention layer does that we would get wrong, or None."""
    try:
        source = "".join(textwrap.dedent(inspect.getsource(method)) for method in _callers(kind))
        nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError):
        return f"the source of {kind.__name__} cannot be read, so its arguments to attention are unknown"
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    passed = {word.arg for call in calls if ast.unparse(call.func) == "attention_interface" for word in call.keywords}
    if unknown := passed - {None, *_UNDERSTOOD, *inspect.signature(forward).parameters}:
        return f"{kind.__name__} passes `{min(map(str, unknown))}` to attention, which ours does not implement"
    if any(re.match(r"isinstance\(\w*mask\w*, torch.Tensor", ast.unparse(call)) for call in calls):
        return f"{kind.__name__} works on its mask only if that is a tensor"
    return None


def own_configs(model: nn.Module) -> None:
    """Give `model` copies of its configs. Another model, such as a reference, may have been built on the same ones."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)
