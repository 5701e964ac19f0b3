"""How the programs of a persistent kernel share out its tiles: each takes the next number from one counter.

Fixed shares would make a launch wait for any program that starts late, as some do while a collective holds their
multiprocessors. A kernel's results must not depend on which program takes which tile. Tiles start in the order of their
numbers, so one may wait for another of a lower number.
"""

import torch
from torch import Tensor

from ottava.kernels.sm90.hopper import gl, gluon


def new_counter(device: torch.device) -> Tensor:
    """The counter of one launch. A kept one would be shared by launches on other streams, and by replays of graphs.

    Its type is FP32 only so that a tape clears it together with its other zeros.
    """
    return torch.zeros(1, dtype=torch.float32, device=device)


@gluon.jit
def take(counter: gl.tensor) -> gl.tensor:
    """The number of the first tile that no program has taken. Numbers go on past the last tile."""
    return gl.atomic_add(counter.to(gl.pointer_type(gl.int32)), 1, sem="relaxed")
