"""An op: one entry point, ordered backends, and a `torch.library` twin for when something is tracing."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava.common.dispatch import Backend, Dispatcher, Objection
from ottava.common.hardware import Hardware
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.runtime import internals, source, tree, trial

_library = torch.library.Library("ottava", "DEF")
stand_ins: list[Callable[..., Any]] = []  # while a model is exported, `stand_in(name, *args)` is traced for each op
source.tag_compiled_graphs()


class Op:
    """Eager calls go straight to the chosen backend. Under a dispatch mode, which includes `torch.compile`, they
    pass through `torch.ops.ottava.<name>`, so the backend is still chosen, and explained, at run time.

    Arguments are positional: tensors, plain values, and (named) tuples of these. Given the same arguments,
    `problem` returns the dispatch key and the device, and `empty` the result with its tensors uninitialised.
    A call either returns new tensors or writes into those of the arguments named in `mutates`, never both.

    An op whose backends are "triton" and "reference" needs a small case for its trial, in `functional/cases.py`.
    """

    def __init__(
        self,
        name: str,
        problem: Callable[..., tuple[Hashable, torch.device]],
        empty: Callable[..., Any],
        backends: Sequence[Backend],
        mutates: Sequence[str] = (),
    ) -> None:
        self.problem, self.empty, self.dispatcher = problem, empty, Dispatcher(name, trial.on_cases(name, backends))
        self.mutated = [list(inspect.signature(problem).parameters).index(argument) for argument in mutates]
        self.returning = self._register(name, "Tensor[] written", "Tensor[]", lambda outputs: outputs)
        self.writing = self._register(f"{name}_", "Tensor(a!)[] written", "()", lambda outputs: None)

    def __call__(self, *args: Any) -> Any:
        if internals.dispatch_modes():
            return self._call_registered(args)
        if tree.holds_negated(args):
            args = self._with_signs_applied(args)
        return self._run(*args)

    def _with_signs_applied(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """`args` with no sign kept as a flag, as that of `z.conj().imag` is. Kernels read memory, and would miss it."""
        if tree.holds_negated(tuple(args[index] for index in self.mutated)):
            raise ValueError(f"{self.dispatcher.op} cannot write to a lazily negated tensor; call resolve_neg() on it")
        return tree.mapped(Tensor.resolve_neg, args)

    def _run(self, *args: Any) -> Any:
        problem, device = self.problem(*args)
        return self.dispatcher.choose(problem, hardware_of(device), args).run(*args)

    def _call_registered(self, args: tuple[Any, ...]) -> Any:
        """Call the twin, which takes the skeleton of `args` as text, and their tensors and symbolic sizes as lists."""
        if stand_ins:
            return stand_ins[-1](self.dispatcher.op, *args)
        _, written = tree.flatten(tuple(args[index] for index in self.mutated))
        tree.strip(args, found := list(written))
        read = [leaf for leaf in found if isinstance(leaf, Tensor)][len(written) :]
        sizes = [leaf for leaf in found if not isinstance(leaf, Tensor)]
        leaves = [*written, *read, *sizes]
        call = tree.dumps(tree.strip(args, leaves))
        result = tree.strip(self.empty(*args), list(leaves), Tensor)
        outputs = (self.writing if written else self.returning)(call, written, read, sizes)
        return tree.fill(result, [*leaves, *(outputs or ())])

    def _register(self, name: str, written: str, returns: str, answer: Callable[[list[Tensor]], Any]) -> Any:
        """Define `torch.ops.ottava.<name>`, and return it. `written` and `returns` are parts of its schema."""

        def unpacking(function: Callable[..., Any]) -> Callable[..., Any]:
            def implementation(call: str, written: list[Tensor], read: list[Tensor], sizes: list[int]) -> Any:
                leaves = [*written, *read, *sizes]
                inputs = len(leaves)
                tree.strip(function(*tree.fill(tree.loads(call), leaves)), leaves, Tensor)
                return answer(leaves[inputs:])  # type: ignore[arg-type]

            return implementation

        _library.define(f"{name}(str call, {written}, Tensor[] read, SymInt[] sizes) -> {returns}")
        _library.impl(name, unpacking(self._run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"ottava::{name}", unpacking(self.empty), lib=_library)
        return getattr(torch.ops.ottava, name).default


def needs_triton(problem: Hashable, hardware: Hardware) -> str | None:
    """The `declines` of a Triton kernel that takes every problem."""
    return hardware.without_triton()


def triton_or_reference(
    kernel: Callable[..., Any], reference: Callable[..., Any], declines: Objection = needs_triton
) -> list[Backend]:
    """The backends of most ops: a Triton kernel, and plain PyTorch wherever that declines."""
    return [Backend("triton", kernel, declines), Backend("reference", reference)]


def filling(empty: Callable[..., Any], fill: Callable[..., None]) -> Callable[..., Any]:
    """The backend that allocates `into = empty(*args)`, calls `fill(*args, into)`, and returns `into`."""

    def run(*args: Any) -> Any:
        fill(*args, into := empty(*args))
        return into

    return run


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
