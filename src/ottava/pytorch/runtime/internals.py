"""Torch's private names, each behind a plain one. The kernels' two are in `kernels/runtime/device.py`.

None is looked up before its first use, so a release of torch that moves one breaks a feature, and not the import.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils.checkpoint import CheckpointPolicy

T = TypeVar("T")
Backward = TypeVar("Backward", bound=Callable[..., Any])
_APPLY = inspect.unwrap(torch.autograd.Function.apply).__code__


# Torch's own functions, where a wrapper would cost each call a Python frame. Use them as `internals.name`.

alias: Callable[..., Tensor]  # (tensor, shape, strides, offset): the same memory, and no view to autograd
dispatch_modes: Callable[[], int]  # how many are active; `torch.compile` traces under some
empty_on_current_gpu: Callable[..., Tensor]  # (shape, strides, dtype), without torch's dispatcher
fused_sgd: Callable[..., None]
pin_memory: Callable[..., Tensor]  # the operator behind `Tensor.pin_memory`
scaled_mm: Callable[..., Tensor]
scaled_mm_v2: Callable[..., Tensor]  # `F.scaled_mm`, but with `out`
sleep_on_gpu: Callable[[int], None]  # a kernel of one thread that spins for so many cycles
to_copy: Callable[..., Tensor]  # the operator behind `Tensor.to`
unsafe_view: Callable[..., Tensor]  # the operator behind `reshaped` and `unflatten_rows`
without_autocast: Callable[[], AbstractContextManager[None]]

_IN_TORCH = {
    "alias": "_C._dynamo.guards._reinterpret_tensor",
    "dispatch_modes": "_C._len_torch_dispatch_stack",
    "empty_on_current_gpu": "_C._dynamo.guards._empty_strided_cuda",
    "fused_sgd": "_fused_sgd_",
    "pin_memory": "ops.aten._pin_memory.default",
    "scaled_mm": "_scaled_mm",
    "scaled_mm_v2": "_scaled_mm_v2",
    "sleep_on_gpu": "cuda._sleep",
    "to_copy": "ops.aten._to_copy.default",
    "unsafe_view": "ops.aten._unsafe_view.default",
    "without_autocast": "_C._DisableAutocast",
}

if not TYPE_CHECKING:  # mypy would accept any name of this module

    def __getattr__(name: str) -> object:
        """Look up one of `_IN_TORCH`, and make it a global, so that later uses do not come here."""
        if name not in _IN_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = found = operator.attrgetter(_IN_TORCH[name])(torch)
        return found


# Autograd's engine


def materializing(backward: Backward) -> Backward:
    """For a `backward` that launches kernels, whose gradients must lie in memory.

    Autograd may hand it zeros that have none, as after `torch.sgn`, or the result of a collective that is under way.
    """

    def wrapper(ctx: Any, *grads: Any) -> Any:
        if torch.compiler.is_compiling():
            return backward(ctx, *grads)
        return backward(ctx, *[g.clone() if g is not None and g._is_zerotensor() else arrived(g) for g in grads])

    return cast(Backward, wrapper)


def backward_task() -> int:
    """The number of the running backward pass, or -1. Nested passes have higher numbers."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_task() >= 0


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. Each thread counts its own, in order of creation."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def gradients_asked_for(inputs: Sequence[Tensor]) -> list[bool]:
    """Whether the running backward pass takes the gradient of each of these inputs of the running node.

    `needs_input_grad` is fixed in forward, and so ignores the `inputs` of `backward` and `autograd.grad`.
    """

    def will_run(node: Any) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # torch's answer for a leaf whose gradient `autograd.grad` returns
            return True

    running = torch._C._current_autograd_node()
    if running is None:  # compiled autograd
        return [tensor.requires_grad for tensor in inputs]
    leaves = {id(getattr(node, "variable", None)): node for node, _ in running.next_functions}
    return [will_run(tensor.grad_fn or leaves.get(id(tensor))) for tensor in inputs]


# Checkpoints


def saved_tensor_hook() -> Callable[..., Any] | None:
    """The active pack hook. A non-reentrant checkpoint installs a new one for its forward, and for each replay."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]


def in_function_forward() -> bool:
    """Whether an `autograd.Function`, such as a reentrant checkpoint, is running its forward."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def outermost_function() -> object | None:
    """The context, which is the node, of the outermost `autograd.Function` that this thread is running forward."""
    inner, forward = sys._getframe(), None
    while (frame := inner.f_back) is not None:
        if frame.f_code is _APPLY:
            forward = inner
        inner = frame
    if forward is None:
        return None
    names, values = forward.f_code.co_varnames, forward.f_locals
    first = values.get(names[0]) if names else None
    first = first[0] if isinstance(first, tuple) and first else first  # a decorator's `*args`
    return first if isinstance(first, torch.autograd.function.BackwardCFunction) else None


def hooked_checkpoint(pack_hook: Callable[..., Any] | None) -> object | None:
    """Torch's record of the non-reentrant checkpoint whose forward, or replay, has installed this hook."""
    hook: Any = getattr(pack_hook, "__wrapped__", pack_hook)
    if not inspect.isfunction(hook) or hook.__module__ != "torch.utils.checkpoint":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or ()))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents()
    return cells["frame"].cell_contents if "frame" in cells else None


def replaying_checkpoint() -> object:
    """In a replay, what `hooked_checkpoint` or `outermost_function` gave in the original call."""
    return hooked_checkpoint(saved_tensor_hook()) or torch._C._current_autograd_node()


def training() -> bool:
    """Whether a backward may follow. A reentrant checkpoint hides that from grad mode."""
    if torch.is_grad_enabled() or not in_function_forward():
        return torch.is_grad_enabled()
    node: Any = outermost_function()
    return node is None or bool(node.next_functions)  # it has none if it was itself called under `no_grad`


# The compiler and dispatch modes


def never_recompute(result: Tensor) -> None:
    """While `torch.compile` traces a checkpoint, have it save the results of the `Op` that returned this one."""
    mode = get_proxy_mode()
    if mode is not None:
        from torch._subclasses.functional_tensor import FunctionalTensor

        traced = result.from_functional() if isinstance(result, FunctionalTensor) else result
        op = get_proxy_slot(traced, mode.tracer).proxy.node.all_input_nodes[0]
        for node in (op, *op.users):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def unobserved(function: Callable[..., T], *args: Any) -> T:
    """Call `function` out of sight of dispatch modes, such as a selective checkpoint's, which counts ops."""
    if not torch._C._len_torch_dispatch_stack():
        return function(*args)
    with torch.utils._python_dispatch._disable_current_modes():
        return function(*args)


def keep_address(tensor: Tensor) -> Tensor:
    """Tell `torch.compile`'s CUDA graphs to use this tensor in place."""
    torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast `check(*others)` that they match `tensors` in type, dtype, device, shape and strides. It keeps none."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


# Memory, views and nested values


def borrowed(tensor: Tensor) -> Any:
    """A storage over this tensor's memory that does not keep it alive."""
    storage = tensor.untyped_storage()
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())


def unflatten_rows(matrix: Tensor, like: torch.Size) -> Tensor:
    """`matrix` with the leading dimensions of `like`. Autograd sees no view, so callers may change it in place."""
    return matrix if len(like) == 2 else torch.ops.aten._unsafe_view.default(matrix, (*like[:-1], matrix.shape[1]))


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    """The tensor of which autograd takes this one for a view, if any."""
    return tensor._base


def versions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """For each tensor, a number that grows with every write that autograd sees."""
    return tuple([tensor._version for tensor in tensors])


def flatten_nested(nested: object) -> tuple[list[Any], object]:
    """The leaves of nested tuples, lists and dicts, and their structure, which `==` compares."""
    return torch.utils._pytree.tree_flatten(nested)


def unflatten_nested(leaves: Sequence[object], structure: Any) -> Any:
    """The inverse of `flatten_nested`."""
    return torch.utils._pytree.tree_unflatten(leaves, structure)


# Data parallelism and optimizers


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a `DTensor`, unknown to autograd. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def arrived(tensor: Any) -> Any:
    """The tensor, unknown to autograd if it stood for a collective's result, which DTensor leaves unwaited for."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def fsdp_has_run(module: Any) -> bool:
    """Whether this module was passed to `fully_shard`, and has since fixed how it gathers its parameters."""
    return hasattr(module, "_get_fsdp_state") and module._get_fsdp_state()._is_root is not None


def under_fsdp(module: torch.nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def reopen_fsdp_backward(module: Any, grad: Tensor) -> None:
    """Have FSDP2 reduce this module's gradients at the end of the running backward pass, even if it has done so before.

    It does nothing for a module that was not itself passed to `fully_shard`.
    """
    if hasattr(module, "_get_fsdp_state"):
        module._get_fsdp_state()._pre_backward(grad)


def in_ddp_forward() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


@functools.cache
def load_optimizer_state_unrounded(kind: type[Tensor]) -> None:
    """Have FP32 state stay FP32 for parameters of this type. Torch casts it, and has no hook for all optimizers."""
    convert = torch.optim.Optimizer._process_value_according_to_param_policy

    def unrounded(param: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(param, kind) and value.dtype == torch.float32:
            param = torch.empty(0, dtype=torch.float32, device=param.device)
        return convert(param, value, *args, **kwargs)

    torch.optim.Optimizer._process_value_according_to_param_policy = staticmethod(unrounded)  # type: ignore[method-assign]


# Attention and collectives


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail with `message` unless the one-element `condition` holds. On a GPU the host does not wait to find out."""
    torch._assert_async(condition, message)


def functional_collectives() -> Any:
    """The namespace of the collectives that a compiled graph can hold. Torch looks each up at its first use."""
    return torch.ops._c10d_functional


def cudnn_attention() -> Callable[..., tuple[Tensor, ...]]:
    """Torch's op for cuDNN's attention, which unlike `scaled_dot_product_attention` also returns the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention.default


def cudnn_attention_backward() -> Callable[..., tuple[Tensor, ...]]:
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


def replace_local_tensor(dtensor: Any, function: Callable[[Tensor], Tensor]) -> None:
    """In place, have a DTensor hold `function` of its local tensor."""
    dtensor._local_tensor = function(dtensor._local_tensor)


def ddp_parameters(ddp: torch.nn.parallel.DistributedDataParallel) -> Sequence[Tensor]:
    """The parameters that it broadcasts and reduces: all but those that it was told to ignore."""
    return ddp._module_parameters


# Tensor subclasses and modules


def wrapper_tensor(kind: type[T], *layout: Any, dtype: torch.dtype, device: torch.device) -> T:
    """A tensor of this subclass with no memory of its own. `layout` is a shape, then optionally strides and offset."""
    return Tensor._make_wrapper_subclass(kind, *layout, dtype=dtype, device=device)  # type: ignore[type-var, misc]


def as_leaf_of_class(kind: type[T], tensor: Tensor) -> T:
    """A tensor of this subclass on the memory of `tensor`, which autograd does not link to it."""
    return Tensor._make_subclass(kind, tensor)  # type: ignore[type-var]


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor.view(shape)`, except that autograd sees no view, so callers may change the result in place."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def map_nested(kind: type[T], function: Callable[[T], object], nested: Any) -> Any:
    """Nested tuples, lists and dicts, with `function` applied to each leaf that is a `kind`."""
    return torch.utils._pytree.tree_map_only(kind, function, nested)


def nested_leaves(nested: object) -> list[Any]:
    return torch.utils._pytree.tree_leaves(nested)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of this call that the operator's schema marks as changed in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """`storage.untyped()`, without its deprecation warning."""
    return storage._untyped_storage


def hooks_around(module: torch.nn.Module) -> str | None:
    """Which hooks a call of `module` would run: "own", else "global", else None."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "own"
    return "global" if torch.nn.modules.module._has_any_global_hook() else None


def output_hooks(module: torch.nn.Module) -> list[Callable[..., Any]] | None:
    """The forward hooks of `module`, or None if a call of it would run any other kind."""
    others = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return None if others or torch.nn.modules.module._has_any_global_hook() else list(module._forward_hooks.values())


def is_last_to_see_keywords(module: torch.nn.Module, pre_hook: Callable[..., Any]) -> bool:
    """Whether no other hook of `module` runs between `pre_hook` and `forward`, or gets the keywords afterwards."""
    last = next(reversed(module._forward_pre_hooks.values()), None)
    return last is pre_hook and not module._forward_hooks_with_kwargs


def is_compiled_apart(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """All hooks that a call of `module` would run, forward and backward: its own and the global ones."""
    kinds = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
    tables = [getattr(module, f"_{kind}") for kind in kinds]
    tables += [getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds]
    return [hook for table in tables for hook in table.values()]


def has_load_hooks(module: torch.nn.Module) -> bool:
    """Whether hooks may rewrite a state dict before `module` loads from it."""
    return bool(module._load_state_dict_pre_hooks)


def flattened_by_fsdp1(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")
