"""Reading someone else's model: which modules are linears, and which of those must stay in high precision."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.module.linear import Linear

# The classes whose `forward` is a plain linear, by module and name: these need no import, and Lightning rebinds
# `nn.Linear`. Each says whether its weight is stored `[in, out]`.
_LINEARS = {
    ("torch.nn.modules.linear", "Linear"): False,
    ("transformers.pytorch_utils", "Conv1D"): True,
    ("transformers.models.falcon.modeling_falcon", "FalconLinear"): False,
}
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_HEADS = {"lm_head", "head", "output", "output_layer", "classifier", "score", "embed_out"}
# The names under which wrappers hold the module that they stand for.
CHECKPOINT_WRAPPER, COMPILE_WRAPPER = "_checkpoint_wrapped_module", "_orig_mod"
_PEFT_WRAPPERS = "base_layer", "original_module", "modules_to_save"
_WRAPPED = re.compile(rf"\.({'|'.join((CHECKPOINT_WRAPPER, COMPILE_WRAPPER, *_PEFT_WRAPPERS))})\b.*")
_CONDITIONING_NAME = re.compile(
    r"\w*modulation|\w+_mod|[ty]_embedder|time_(emb\w*|mlp|proj)|(time|vector|guidance)_in|pooler", re.IGNORECASE
)
_CONDITIONING_CLASS = re.compile(r"Ada(Layer|Group|RMS)Norm|AdaLN(?!\w*Block)|NormZero|Modulation$|Timestep\w*Embed")
_TOP_K = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "topk"
_METADATA = {"dtype", "device", "shape", "size", "ndim", "is_cuda", "requires_grad"}  # to read these uses no value


def linear_class(kind: type) -> type[nn.Module] | None:
    """The nearest of the linears that we know, if this class derives from one."""
    return next((base for base in kind.__mro__ if (base.__module__, base.__name__) in _LINEARS), None)


def is_linear(module: nn.Module) -> bool:
    return linear_class(type(module)) is not None


def is_transposed(kind: type) -> bool:
    """Whether its weight is stored `[in, out]`."""
    base = linear_class(kind)
    return base is not None and _LINEARS[base.__module__, base.__name__]


def unwrapped_name(name: str) -> str:
    """A module's name without what checkpointing, compiling and peft's adapters add to it."""
    return ".".join(part for part in name.split(".") if part not in (CHECKPOINT_WRAPPER, COMPILE_WRAPPER, "base_layer"))


def whole_shape(parameter: Tensor) -> torch.Size:
    """DeepSpeed's ZeRO-3 empties a parameter except while its layer runs, and keeps the shape in a tag."""
    return getattr(parameter, "ds_shape", parameter.shape)


def holds_matrices(module: nn.Module) -> bool:
    """Whether the module, not being an embedding, has a parameter of its own with two or more dimensions."""
    matrices = (p for p in module.parameters(recurse=False) if nn.parameter.is_lazy(p) or len(whole_shape(p)) > 1)
    return not isinstance(module, nn.Embedding) and next(matrices, None) is not None


def is_matrix_layer(module: nn.Module) -> bool:
    """A linear, or another layer with matrices and no layers inside it: what an engine might take to be quantized."""
    return is_linear(module) or (holds_matrices(module) and next(module.children(), None) is None)


def ruled_out(model: nn.Module, keeps_head: bool = True) -> dict[nn.Module, str]:
    """The linears that their part in the model rules out, each with the reason."""
    roles = {
        "its parent uses the weight without calling it": _bypassed(model),
        "an adapter, whose small updates quantization would drown": _adapters(model),
        "it sees one row a sample, too few to gain": _conditioning(model),
        "a router, whose errors change which experts a token gets": _routers(model),
        "the output head, whose errors go straight into the loss": _heads(model) if keeps_head else iter(()),
    }
    return {
        inner: reason
        for reason, modules in roles.items()
        for module in modules
        for inner in module.modules()
        if _is_any_linear(inner)
    }


def work_per_token(model: nn.Module) -> dict[nn.Module, float]:
    """For each module that holds matrices, how many of their elements a token is multiplied by.

    A token meets only its own experts. Their number is what the nearest module around them, or its config, says.
    """
    work: dict[nn.Module, float] = {}

    def visit(module: nn.Module, top_k: int | None, used: float) -> None:
        holders = module, getattr(module, "config", None)
        said = [getattr(holder, name, None) for holder in holders for name in _TOP_K]
        top_k = next((count for count in said if isinstance(count, int)), top_k)
        if holds_matrices(module):
            own = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
            work[module] = used * sum(shape.numel() for shape in map(whole_shape, own) if len(shape) > 1)
        for name, child in module.named_children():
            counts = _expert_counts(child) if "experts" in _words(name) else set()
            visit(child, top_k, used * min(1, top_k / max(counts)) if top_k and any(counts) else used)

    visit(model, None, 1.0)
    return work


def _is_any_linear(module: nn.Module) -> bool:
    return is_linear(module) or isinstance(module, Linear)


def _words(name: str) -> set[str]:
    """The lower-case words of a name in snake case or camel case."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+", name.replace("LoRA", "Lora"))}


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """The output heads: linears tied to an embedding, a last linear with a usual name, and what the model names."""
    linears = {name: module for name, module in model.named_modules() if _is_any_linear(module)}
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    yield from (module for module in linears.values() if id(getattr(module, "weight", None)) in tables)
    adapters = {inner for adapter in _adapters(model) for inner in adapter.modules()}
    for name in [name for name, module in linears.items() if module not in adapters][-1:]:
        outermost = _WRAPPED.sub("", name)
        if outermost.rpartition(".")[2] in _HEADS:
            yield model.get_submodule(outermost)
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            if isinstance(head, nn.Module):
                yield head


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """What is called a router; and beside experts, what is called a gate or has one output for each of them."""
    for parent in model.modules():
        children = dict(parent.named_children())
        words = {name: _words(name) | _words(type(child).__name__) for name, child in children.items()}
        experts = [child for name, child in children.items() if "experts" in words[name]]
        counts = {count for bank in experts for count in _expert_counts(bank)}
        for name, child in children.items():
            if child in experts or any("experts" in _words(inner) for inner, _ in child.named_modules()):
                continue
            named = "router" in words[name] or type(child).__name__.endswith(("Gating", "TopKGate", "MoEGate"))
            gate = bool(_words(name) & {"gate", "gating", "wg"}) and "proj" not in words[name]
            scores_each = _is_any_linear(child) and getattr(child, "out_features", None) in counts
            if named or (experts and (gate or scores_each)):
                yield child


def _conditioning(model: nn.Module) -> Iterator[nn.Module]:
    """What turns a diffusion model's timestep into modulation, and what pools a sequence, by their usual names."""
    for parent in model.modules():
        for name, child in parent.named_children():
            if _CONDITIONING_NAME.fullmatch(name) or _CONDITIONING_CLASS.search(type(child).__name__):
                yield child


def _expert_counts(bank: nn.Module) -> set[int]:
    """How many experts `bank` may hold: they are the children of a container, or are stacked in 3-D parameters."""
    if isinstance(bank, _CONTAINERS):
        return {len(bank)}
    return {shape[0] for shape in map(whole_shape, bank.parameters(recurse=False)) if len(shape) == 3}


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """All that peft adds to a model, and what others call LoRA or an adapter."""
    for parent in model.modules():
        from_peft = hasattr(type(parent), "adapter_layer_names")
        for name, child in parent.named_children():
            if from_peft:
                added = name not in _PEFT_WRAPPERS
            elif type(child).__module__.startswith("peft.") or _words(name) & {"lora", "adapter", "adapters"}:
                added = not any(map(_wraps_a_base, child.modules()))
            else:
                added = False
            if added:
                yield child


def _wraps_a_base(module: nn.Module) -> bool:
    """Whether this is a whole model, or a layer with its adapter, and so no adapter itself."""
    parts = {name for name, _ in module.named_children()}
    whole_model = hasattr(type(module), "get_input_embeddings")
    return whole_model or bool(parts & {"base", "base_model", "model", *_PEFT_WRAPPERS})


class _Uses(NamedTuple):
    """What the forward pass of a class does with its submodules, by their dotted names."""

    weights: frozenset[str]  # it computes with their `weight`
    called: frozenset[str]  # it calls them, or hands them on


def weights_read(model: nn.Module) -> set[nn.Module]:
    """The modules whose `weight` a parent computes with, whether or not it also calls them."""
    return {module for parent in model.modules() for module in _found(parent, _uses(parent).weights)}


def _bypassed(model: nn.Module) -> Iterator[nn.Module]:
    """The linears whose weight a parent computes with, without ever calling them."""
    for parent in model.modules():
        uses = _uses(parent)
        yield from _found(parent, uses.weights - uses.called)


def _found(parent: nn.Module, names: frozenset[str]) -> Iterator[nn.Module]:
    """The linears inside `parent` that have one of these dotted names."""
    if names:
        inside = parent.named_modules(remove_duplicate=False)
        yield from (module for name, module in inside if name in names and _is_any_linear(module))


def _uses(module: nn.Module) -> _Uses:
    kind: type = type(module)
    return _uses_in_class(kind)


@functools.lru_cache(maxsize=1024)
def _uses_in_class(kind: type) -> _Uses:
    """The class's `_Uses`, from the bytecode of `forward` and of the methods that it reaches. No source is needed."""
    paths: set[tuple[str, ...]] = set()
    unread, seen = {"forward"}, set()
    while unread:
        seen.add(method := unread.pop())
        for base in kind.__mro__:
            function = vars(base).get(method)
            if inspect.isfunction(function) and base is not nn.Module:
                paths.update(_paths_from_self(getattr(inspect.unwrap(function), "__code__", function.__code__)))
        unread = {path[0] for path in paths} - seen
    weights = {
        ".".join(path[: path.index("weight")])
        for path in paths
        if "weight" in path[1:] and _METADATA.isdisjoint(path[path.index("weight") + 1 :][:1])
    }
    called = {".".join(path).removesuffix(".forward") for path in paths}
    return _Uses(frozenset(weights - {""}), frozenset(called))


def _paths_from_self(code: CodeType) -> Iterator[tuple[str, ...]]:
    """`("a", "b")` for each `self.a.b` in the code, and in the functions and comprehensions inside it."""
    path: list[str] | None = None
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if path is not None and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(argument)
            continue
        if path:
            yield tuple(path)
        # From Python 3.13, one instruction may name two variables. The second ends on top of the stack.
        variable = argument[-1] if isinstance(argument, tuple) and argument else argument
        path = [] if ("LOAD_FAST" in operation or operation == "LOAD_DEREF") and variable == "self" else None
        if isinstance(argument, CodeType):
            yield from _paths_from_self(argument)
