"""Transformer Engine 1.6 and 1.7 kept attention's state in a child, which Ottava's attention does not have."""

import io

import pytest
import torch
from support.common import assert_identical

import ottava.pytorch as te

OWN, CHILDS = "core_attention._extra_state", "core_attention.fused_attention._extra_state"


@pytest.mark.parametrize("keys", [[CHILDS], [OWN, CHILDS]])
def test_a_strict_load_takes_the_childs_state(keys):
    saved, layer, state = te.MultiheadAttention(16, 2), te.MultiheadAttention(16, 2), io.BytesIO()
    torch.save(None, state)
    layer.load_state_dict(saved.state_dict() | dict.fromkeys(keys, state), strict=True)
    assert_identical(layer.state_dict(), saved.state_dict())


def test_other_keys_of_that_child_are_still_unexpected():
    layer = te.MultiheadAttention(16, 2)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*fused_attention\.weight"):
        layer.load_state_dict(layer.state_dict() | {"core_attention.fused_attention.weight": torch.zeros(1)})
