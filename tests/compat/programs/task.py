"""What the clients train: predicting the next token of a counting sequence."""

import json

import torch
from torch import nn

VOCABULARY, STEPS = 64, 20


def batch(step):
    start = torch.randint(VOCABULARY, (4, 1), generator=torch.Generator().manual_seed(step))
    tokens = (start + torch.arange(33)) % VOCABULARY
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def torch_model():
    torch.manual_seed(0)
    layers = nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, VOCABULARY, bias=False)
    return nn.Sequential(nn.Embedding(VOCABULARY, 128), *layers)


def finish(losses, report, **more):
    decisions = [(decision.op, decision.problem, decision.backend) for decision in report]
    print(json.dumps({"losses": losses, "decisions": decisions, **more}), flush=True)
