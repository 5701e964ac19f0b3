"""The update of delayed scales against the rule, written out slot by slot."""

import math

import pytest
import torch
from support.common import assert_identical

import ottava
from ottava.common.plan import Delay
from ottava.pytorch.functional.delayed import Scales, Update, advance


def expected(scale, history, limit, algo):
    finite = [amax if math.isfinite(amax) else 0.0 for amax in history]
    if finite[0] == 0:
        return scale, [0.0, *history[1:]]
    history, amax = finite, max(finite) if algo == "max" else finite[0]
    scale = min((torch.tensor(limit) / torch.tensor(amax)).item(), torch.finfo(torch.float32).max)
    return scale, [0.0, *history[2:], history[0]][: len(history)]


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("algo", ["max", "most_recent"])
@pytest.mark.parametrize("length", [1, 2, 5, 1500])
def test_update(kernel_device, length, algo, backend):
    history, scale = torch.rand(length, 8), torch.rand(8)
    history[0, 1], history[-1, 2], history[:, 3], history[length // 2 :, 4] = 0.0, torch.inf, 1e-40, 7.0
    history[1:2, 0] = 9.0  # the oldest amax counts once more
    history[0, 5], history[0, 6], history[length // 2, 7] = torch.inf, torch.nan, torch.nan
    maxima = (448.0,) * 3 + (57344.0,) * 5
    want = [expected(s, h, m / 4, algo) for s, h, m in zip(scale.tolist(), history.T.tolist(), maxima)]
    scales = Scales(scale.to(kernel_device), history.to(kernel_device))
    with ottava.force(update_scales=backend):
        advance([(scales, Update(Delay(length, 2, False, algo, None), maxima, None))])
    assert_identical(scales.scale.cpu(), torch.tensor([s for s, _ in want]))
    assert_identical(scales.amax_history.cpu(), torch.tensor([h for _, h in want]).T)
