"""Records a tape: each torch call and kernel launch becomes a line of a Python function.

Four things make the tape cheaper than the calls that it repeats:

- Launches get addresses, so views made only for them vanish.
- Small buffers that only launches use are no tensors either, but parts of one allocation, the *scratch*.
- Allocations skip torch's dispatcher.
- Zeroed FP32 buffers and FP32 scalars share a *pool*, which one launch clears.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ottava.common.formats import round_up
from ottava.kernels.runtime.device import thread_state
from ottava.pytorch.runtime import internals

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)
_ZEROS = (torch.zeros, Tensor.new_zeros)
_VIEWS = frozenset(
    {"__get__", "__getitem__", "as_strided", "contiguous", "expand", "flatten", "reshape", "to", "transpose", "view"}
)
# Reads that the signature fixes; `storage_offset` is not one.
# Any other call that returns no tensor may steer the Python, and no tape can repeat that.
_METADATA = frozenset(
    {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "is_neg", "numel", "size", "stride"}
)

SCRATCH = 32 * 2**20  # bytes at most. All of it lives as long as the call, so large buffers come and go on their own
_ALIGNMENT = 512  # as torch's allocator gives

Input = Tensor | Callable[..., object]  # what a tape takes anew on every call


class _Line(NamedTuple):
    """A statement of the tape, and the variables that it reads and defines."""

    code: str
    reads: list[str]
    addresses: list[str]  # the variables of which it reads only the address
    defines: list[str]
    pure: bool = False  # can be dropped if nothing reads what it defines


class _Place(NamedTuple):
    """A tensor's variable, and its address as a byte offset from another variable's."""

    name: str
    root: str
    offset: int


class _Address(int):
    """All that a launcher asks of a tensor."""

    data_ptr = int.__index__


class Recorder(TorchFunctionMode):
    """While it is entered, writes down what the running function does with `inputs`, which are all different."""

    def __init__(self, inputs: tuple[Input, ...]) -> None:
        super().__init__()
        self.places, self.count = WeakIdKeyDictionary(), 0
        self.pooled, self.zeroed = 0, False  # the pool's elements, and whether any must be 0
        self.constants: dict[str, Any] = {}
        self.lines: list[_Line] = []
        self.reads: list[str] = []  # by the line that is being written
        self.addresses: list[str] = []
        self.allocated: dict[str, int] = {}  # the bytes of each variable that is a new, blank buffer
        self.parameters = [self._define(tensor) for tensor in inputs]
        self.functions = {id(each): name for each, name in zip(inputs, self.parameters) if not isinstance(each, Tensor)}
        self.device = next(each.device for each in inputs if isinstance(each, Tensor))
        self.abandoned = False

    def __enter__(self) -> "Recorder":
        thread_state.recorder = self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        thread_state.recorder = None
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if thread_state.recorder is not self:  # during a `call_out`
            return result
        if func is Tensor.__setitem__:
            self._write(self._call(func, *args), [])
        elif isinstance(result, Tensor):
            self._record(func, args, kwargs or {}, result)
        elif isinstance(result, (tuple, list)) and any(isinstance(item, Tensor) for item in result):
            call, names = self._call(func, *args, **(kwargs or {})), [self._define(item) for item in result]
            self._write(f"{', '.join(names)}, = {call}", names)
        elif func.__name__ not in _METADATA:
            self.abandoned = True
        return result

    def _record(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        layout = tuple(result.shape), result.stride()
        poolable = func in _ZEROS or (func in _ALLOCATORS and result.numel() == 1)
        if poolable and result.dtype == torch.float32 and result.device == self.device:
            return self._take_from_pool(result, func in _ZEROS)
        if func in _ALLOCATORS and result.device == self.device:
            name = self._define(result)
            self.allocated[name] = result.untyped_storage().nbytes()
            return self._write(f"{name} = {self._allocation(*layout, result.dtype)}", [name], pure=True)
        if func is internals.unsafe_view:
            call, pure = self._call(internals.alias, args[0], *layout, 0), True
        else:
            call = self._call(func, *args, **kwargs)
            pure = func.__name__ in _VIEWS and _shares_storage(result, args[0])
        name = self._define(result, args[0] if pure else None)
        self._write(f"{name} = {call}", [name], pure)

    def _allocation(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> str:
        if self.device.type == "cuda":
            return self._call(internals.empty_on_current_gpu, shape, strides, dtype)
        return self._call(torch.empty_strided, shape, strides, dtype=dtype, device=self.device)

    def _take_from_pool(self, tensor: Tensor, zeroed: bool) -> None:
        name, layout = self._define(tensor), self._code((tuple(tensor.shape), tensor.stride()))
        self.places[tensor] = _Place(name, "pool", 4 * self.pooled)
        self.reads.append("pool")
        self._write(f"{name} = {self._code(internals.alias)}(pool, *{layout}, {self.pooled})", [name], pure=True)
        self.pooled, self.zeroed = self.pooled + round_up(tensor.numel(), 32), self.zeroed or zeroed

    def launch(self, run: Callable[..., None], before: tuple[Any, ...], after: tuple[Any, ...]) -> None:
        """Record `run(*before, stream, *after)`, with the addresses of the tensors in `after`."""
        arguments = [*map(self._code, before), "stream", *(self._code(value, address=True) for value in after)]
        self._write(f"{self._code(run)}({', '.join(arguments)})", [])

    def call_out(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        """Call one of the inputs, and record the call but not what it does."""
        self._write(f"{self.functions[id(function)]}({', '.join(map(self._code, arguments))})", [])
        self.lines[-1].reads.append(self.functions[id(function)])
        thread_state.recorder = None
        try:
            function(*arguments)
        finally:
            thread_state.recorder = self

    def compile(self, result: Any, current_stream: Callable[[], int]) -> Callable[..., Any] | None:
        """The tape: a function of new inputs that returns its counterpart of `result`. None if it is abandoned."""
        self._write(f"return {self._code(result)}", [])
        if self.abandoned:
            return None
        pool = self._allocation((self.pooled,), (1,), torch.float32) + ".zero_()" * self.zeroed
        lines = self._with_scratch(_needed([_Line(f"pool = {pool}", [], [], ["pool"], pure=True), *self.lines]))
        header = f"def tape({', '.join(self.parameters)}):", f"stream = {self._call(current_stream)}"
        exec("\n    ".join([*header, *_with_deletions(lines)]), self.constants)
        return self.constants["tape"]

    def _with_scratch(self, lines: list[_Line]) -> list[_Line]:
        """`lines`, in which the smallest buffers that are known only by address are parts of one allocation."""
        tensors = {name for line in lines for name in line.reads}
        buffers = {name for line in lines for name in line.defines if name in self.allocated and name not in tensors}
        offsets, size = {}, 0
        for length, name in sorted((self.allocated[name], name) for name in buffers):
            if size + length <= SCRATCH:
                offsets[name], size = size, size + round_up(length, _ALIGNMENT)
        if not offsets:
            return lines
        # As a plain local, the scratch is freed when the tape returns.
        opening = f"scratch = {self._allocation((size,), (1,), torch.uint8)}; start = scratch.data_ptr()"
        parts = "".join(f"; {name} = {self._code(_Address)}(start + {offset})" for name, offset in offsets.items())
        others = [line for line in lines if offsets.keys().isdisjoint(line.defines)]
        return [_Line(opening + parts, [], [], list(offsets)), *others]

    def _write(self, code: str, defines: list[str], pure: bool = False) -> None:
        self.lines.append(_Line(code, self.reads, self.addresses, defines, pure))
        self.reads, self.addresses = [], []

    def _define(self, tensor: Any, source: Tensor | None = None) -> str:
        """The name of a new variable for `tensor`. If `source` is given, `tensor` is a view of it."""
        self.count += 1
        name, viewed = f"t{self.count}", None if source is None else self.places.get(source)
        if source is not None and viewed is not None:
            self.places[tensor] = _Place(name, viewed.root, viewed.offset + tensor.data_ptr() - source.data_ptr())
        elif isinstance(tensor, Tensor):
            self.places[tensor] = _Place(name, name, 0)
        return name

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> str:
        arguments = [*map(self._code, args), *(f"{key}={self._code(value)}" for key, value in kwargs.items())]
        return f"{self._code(func)}({', '.join(arguments)})"

    def _code(self, value: Any, address: bool = False) -> str:
        """An expression for `value`. Only generated names and numbers enter the source."""
        if isinstance(value, Tensor):
            self.abandoned |= value not in self.places
            name, root, offset = self.places.get(value, _Place("unknown", "unknown", 0))
            if address:
                self.addresses.append(root)
                return f"{root}.data_ptr(){f' + {offset}' * bool(offset)}"
            self.reads.append(name)
            return name
        if isinstance(getattr(value, "base", None), Tensor):  # a TMA descriptor
            return f"{self._code(_relocator(value))}({self._code(value.base, address=True)})"
        if isinstance(value, (tuple, list)) and _holds_tensors(value):
            items = "".join(f"{self._code(item, address)}, " for item in value)
            return f"({items})" if type(value) in (tuple, list) else f"{self._code(type(value))}({items})"
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name


def _needed(lines: list[_Line]) -> list[_Line]:
    """`lines`, without the pure ones whose results nothing uses."""
    needed: list[_Line] = []
    used: set[str] = set()
    for line in reversed(lines):
        if not line.pure or used.intersection(line.defines):
            needed.append(line)
            used.update(line.reads, line.addresses)
    return needed[::-1]


def _with_deletions(lines: list[_Line]) -> list[str]:
    """Their code, with each variable deleted after its last use, so that memory is freed as early as without a tape."""
    body: list[str] = []
    live: set[str] = set()
    for line in reversed(lines):
        body += [*(f"del {name}" for name in {*line.reads, *line.addresses, *line.defines} - live), line.code]
        live.update(line.reads, line.addresses)
    return body[::-1]


def _shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(_holds_tensors, value))
    return isinstance(value, Tensor) or isinstance(getattr(value, "base", None), Tensor)


def _relocator(descriptor: Any) -> Callable[[int], Any]:
    """A function that copies a TMA descriptor to another address. It caches, since torch's allocator repeats itself."""
    kind, fields = type(descriptor), vars(descriptor) | {"base": None}

    @functools.lru_cache(64)
    def at(address: int) -> Any:
        twin: Any = object.__new__(kind)
        vars(twin).update(fields, base=_Address(address))
        return twin

    return at
