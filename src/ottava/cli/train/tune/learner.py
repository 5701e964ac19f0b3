"""A transformers model in training: converted, perhaps adapted and sharded, with its optimizer."""

import importlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

import ottava
from ottava.cli.options import training_recipe
from ottava.cli.train.mesh import Mesh
from ottava.cli.train.tune.optimizer import Optimizer
from ottava.cli.train.tune.rows import Batch, Rows
from ottava.cli.train.tune.source import ModelSource
from ottava.integrations.transformers import unpadded
from ottava.pytorch.scaling.delayed_state import KEYS
from ottava.pytorch.tools.survey import is_linear


class Method(NamedTuple):
    """How to train."""

    recipe: str
    fp8_attention: bool
    lora: int | None  # the adapters' rank
    frozen_fp8: bool
    recompute: bool
    packs: bool  # whether a row may hold several documents
    rows_at_once: int  # in one pass of one rank


class Learner:
    def __init__(self, source: ModelSource, method: Method, mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.device, self.packs, self.rows_at_once = mesh, device, method.packs, method.rows_at_once
        self.balances = _balances_experts(source)
        self.model = source.load(device, keeps_codes=method.frozen_fp8)
        if method.recompute:
            renamed = getattr(self.model, "activation_checkpointing_enable", None)  # in later releases
            (renamed or self.model.gradient_checkpointing_enable)({"use_reentrant": False})
        layer_kinds = set(self.model._no_split_modules or ())
        if method.lora:
            self.model = _with_adapters(self.model, method.lora)
        recipe = training_recipe(method.recipe, method.fp8_attention) or "bf16"
        self.conversion = ottava.convert(self.model, recipe, frozen_fp8=method.frozen_fp8)
        if mesh.devices is not None:
            _shard(self.model, layer_kinds, mesh)
        self.optimizer = Optimizer(self.model)
        self.model.train()

    def learn(self, rows: Rows, chosen: np.ndarray, done: int, learning_rate: float) -> Tensor:
        """One step on the `chosen` rows, which all ranks are given. Returns the mean loss of their targets."""
        targets, total = rows.targets(chosen), torch.zeros((), device=self.device)
        for own in chosen.reshape(-1, self.mesh.size, self.rows_at_once)[:, self.mesh.rank]:
            loss = self._mean_loss(rows.batch(own, self.device)) * (rows.targets(own) / targets)
            (loss * self.mesh.size).backward()  # FSDP2 divides by the ranks
            self.optimizer.collect()
            total += loss.detach()
        self.optimizer.step(done, learning_rate)
        return self.mesh.total(total)

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> float:
        """The mean loss of all the targets of `rows`."""
        self.model.eval()
        every, total = np.arange(len(rows)), torch.zeros((), device=self.device)
        at_once = self.mesh.size * self.rows_at_once
        for start in range(0, len(rows), at_once):
            own = every[start : start + at_once][self.mesh.rank :: self.mesh.size]
            batch = rows.batch(own if len(own) else every[:1], self.device)  # every rank must join the gathers
            total += self._mean_loss(batch) * rows.targets(own)
        self.model.train()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # the root would stay whole until a backward
        return self.mesh.total(total).item() / rows.targets(every)

    def scales(self) -> dict[str, Tensor]:
        """The delayed scales, if the recipe has any."""
        return {key: value for key, value in self.model.state_dict().items() if key.rpartition(".")[2] in KEYS}

    def _mean_loss(self, batch: Batch) -> Tensor:
        """A row with one document needs no mask: no token sees the padding after it."""
        inputs: dict[str, Any] = {"input_ids": batch.tokens, "labels": batch.labels, "use_cache": False}
        if self.packs:
            inputs |= {"position_ids": batch.positions, "attention_mask": unpadded.mask_for(batch.tokens)}
            inputs |= {"cu_seq_lens_q": batch.bounds, "cu_seq_lens_k": batch.bounds}
            inputs |= {"max_length_q": batch.longest, "max_length_k": batch.longest}
        if self.balances:
            inputs["output_router_logits"] = self.model.training
        return self.model(**inputs).loss


def _balances_experts(source: ModelSource) -> bool:
    """Whether training adds the model's own balance loss. Random routers need it, and others get it if they ask."""
    config = source.text_config
    return hasattr(config, "router_aux_loss_coef") and (
        source.is_random or getattr(config, "output_router_logits", False)
    )


def _with_adapters(model: Any, rank: int) -> Any:
    """They are BF16 like the rest, and the optimizer keeps their other bits."""
    peft = importlib.import_module("peft")
    # To peft, "all-linear" also means routers and stacked experts, whose whole weights each call would then rebuild.
    head = model.get_output_embeddings()
    linears = [name for name, module in model.named_modules() if is_linear(module) and module is not head]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=linears)
    adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    adapted.active_peft_config.target_modules = set(linears)  # it shortens them, and on loading would match experts
    return adapted


def _shard(model: nn.Module, layer_kinds: set[str], mesh: Mesh) -> None:
    assert mesh.devices is not None
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    layers = [module for module in model.modules() if type(module).__name__ in layer_kinds]
    for module in (*reversed(layers), model):
        fully_shard(module, mesh=mesh.devices["dp"], mp_policy=policy)
