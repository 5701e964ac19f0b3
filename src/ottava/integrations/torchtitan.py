"""`convert` as one of torchtitan's model converters. It is written for torchtitan 0.3.

Torchtitan's converters rewrite the tree of configs from which a model is built. Ours only changes the root, whose
`build` then converts what it has built: on the meta device, and before any sharding.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchtitan.components.quantization import QuantizationConverter
from torchtitan.distributed.parallel_dims import MeshAxisName
from torchtitan.tools.logging import logger

from ottava.common.recipe import Recipe
from ottava.integrations.convert import convert
from ottava.pytorch.parallel.placements import Spread, cut_dim, ranks_along
from ottava.pytorch.tools import adoption
from ottava.pytorch.tools.conversion import ConvertedLinear

__all__ = ["OttavaConverter"]


class OttavaConverter(QuantizationConverter):
    """Pass `OttavaConverter.Config(...)` among the `converters` of a model's `model_registry`."""

    @dataclass(kw_only=True, slots=True)
    class Config(QuantizationConverter.Config):
        """Arguments of `ottava.convert`."""

        recipe: Recipe | str | None = None
        skip: tuple[str, ...] = ()
        min_features: int | None = None
        quantize_head: bool = False

    def __init__(self, config: Config) -> None:
        self.config = config

    def convert(self, model_config: Any) -> Any:
        """A config with the same fields, which builds the converted model."""
        options, base = self.config, type(model_config)

        def build(config: Any, **kwargs: Any) -> nn.Module:
            model = base.build(config, **kwargs)
            report = convert(
                model,
                options.recipe,
                options.skip,
                min_features=options.min_features,
                quantize_head=options.quantize_head,
            )
            logger.info("Ottava: %s", report)
            adoption.adopt(model, _Model)
            return model

        converting = dataclasses.make_dataclass(
            base.__name__, [], bases=(base,), namespace={"build": build}, kw_only=True, slots=True
        )
        return converting(**{field.name: getattr(model_config, field.name) for field in dataclasses.fields(base)})


class _Model(adoption.Adopted):
    """A converted model of torchtitan's."""

    def parallelize(self, parallel_dims: Any) -> None:
        """Under the `spmd_types` backend weights are no DTensors, so only their configs say how ranks share them."""
        super().parallelize(parallel_dims)  # type: ignore[misc]
        if parallel_dims.spmd_backend != "spmd_types" or not parallel_dims.tp_enabled:
            return
        peers = (ranks_along(parallel_dims.get_mesh("tp"), 0),)
        for module in self.modules():
            sharding = getattr(module, "_sharding_config", None)
            if isinstance(module, ConvertedLinear) and sharding is not None:
                dim = cut_dim(sharding.state_shardings["weight"].per_axis_spmd_types()[MeshAxisName.TP], 2)
                module._ottava.spread_over(Spread((), peers if dim == 1 else (), peers if dim == 0 else ()))
