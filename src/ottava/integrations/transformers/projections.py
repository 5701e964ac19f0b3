"""The attention modules of the families that we know: all that happens around the attention function."""

import inspect
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ottava.common.functions import Heads
from ottava.integrations.transformers.layers import AfterNorm
from ottava.pytorch.attention.heads import latent_heads, split_heads
from ottava.pytorch.linear.residuals import Residual
from ottava.pytorch.tools import fusion
from ottava.pytorch.tools.fusion import ConvertedNorm, Step
from ottava.pytorch.tools.survey import whole_shape

_ROTARY_FUNCTIONS = "rotate_half", "apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave", "_apply_rotary_emb"


class Tables(NamedTuple):
    """RoPE's, as `split_heads` takes them."""

    cos: Tensor
    sin: Tensor


class Entry(NamedTuple):
    """The module's input, and what its layer has handed it."""

    x: Tensor
    norm: ConvertedNorm | None
    residual: Residual | None


class Projected(NamedTuple):
    """A linear that reads the module's input, and what its output holds."""

    name: str
    heads: tuple[Heads, ...]
    gammas: tuple[Tensor | None, ...]  # for each of `heads`


class QKV(NamedTuple):
    """Each is `[batch, heads, length, dim]`."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class Attention(AfterNorm):
    """The norm, q, k and v run as one chain. One kernel then splits, normalizes and rotates the heads."""

    config: Any
    head_dim: int
    o_proj: Any
    _cache_argument: ClassVar[str]  # transformers renamed it in 5.24

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_original" in vars(cls):
            renamed = "cache" in inspect.signature(cls._original.forward).parameters
            cls._cache_argument = "cache" if renamed else "past_key_values"

    @classmethod
    def stands_in_for(cls, original: type) -> list[tuple[object, str]]:
        modeling = inspect.getmodule(original)
        rotary = [(modeling, name) for name in _ROTARY_FUNCTIONS if hasattr(modeling, name)]
        return [*super().stands_in_for(original), *rotary]

    def obstacle(self) -> str | None:
        if not self._has_plain_head_norms():
            return "q_norm or k_norm has hooks, or is not converted"
        return fusion.sharing_obstacle(self, tuple([linear.name for linear in self._projections()]))

    def sharing(self) -> tuple[str, ...]:
        return tuple([linear.name for linear in self._projections()]) if self.obstacle() is None else ()

    def forward(
        self,
        hidden_states: Tensor,
        *args: Any,
        leading_norm: ConvertedNorm | None = None,
        residual: Residual | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if args or not self._takes(hidden_states, kwargs):
            hidden_states = hidden_states if leading_norm is None else leading_norm(hidden_states)
            return super().forward(hidden_states, *args, **kwargs)
        tables, mask = Tables(*kwargs.pop("position_embeddings")), kwargs.pop("attention_mask", None)
        cache = kwargs.pop(self._cache_argument, None)
        qkv = self._qkv(Entry(hidden_states, leading_norm, residual), tables, cache, kwargs)

        functions, eager = self._modeling.ALL_ATTENTION_FUNCTIONS, self._modeling.eager_attention_forward
        attend = functions.get_interface(self.config._attn_implementation, eager)
        dropout, options = self.attention_dropout if self.training else 0.0, self._family.options(self)
        out, weights = attend(self, *qkv, mask, dropout=dropout, scaling=self.scaling, **options, **kwargs)
        out = out.reshape(*hidden_states.shape[:2], -1).contiguous()
        if residual is None or not residual.direct or fusion.linear_obstacle(self.o_proj) is not None:
            return self.o_proj(out), weights
        return fusion.run(out, None, Step((self.o_proj,)), residual=residual, last=True), weights

    def _takes(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether this is a call as the family's model makes it."""
        tables = kwargs.get("position_embeddings")
        if not (fusion.is_plain(x) and x.ndim == 3 and x.numel() > 0 and isinstance(tables, tuple | list)):
            return False
        for table in tables:
            if not fusion.is_plain(table) or table.requires_grad or table.device != x.device or table.ndim != 3:
                return False
            if table.shape[1:] != (x.shape[1], self._table_width()) or table.shape[0] not in (1, x.shape[0]):
                return False
        deprecated = self._cache_argument == "cache" and "past_key_values" in kwargs
        return not deprecated and self.is_current() and self._has_plain_head_norms()

    def _table_width(self) -> int:
        return self.head_dim // 2 if self._family.half_tables else self.head_dim

    def _head_norms(self) -> tuple[Any, Any]:
        return (self.q_norm, self.k_norm) if self._family.head_norms else (None, None)

    def _has_plain_head_norms(self) -> bool:
        norms = [norm for norm in self._head_norms() if norm is not None]
        return all(fusion.can_bypass_norm(norm) and whole_shape(norm.weight) == (self.head_dim,) for norm in norms)

    def _projections(self) -> tuple[Projected, ...]:
        """The number of heads is left open: it follows from each output's width, as it does in transformers."""
        dim, projections = self.head_dim, []
        for name, norm in zip(("q_proj", "k_proj"), self._head_norms()):
            settings, gamma = (None, None) if norm is None else (norm.settings(), norm.weight)
            projections.append(Projected(name, (Heads(_OPEN, dim, dim, False, settings),), (gamma,)))
        return *projections, Projected("v_proj", (Heads(_OPEN, dim),), (None,))

    def _project(self, entry: Entry, tables: Tables) -> list[Tensor]:
        """Every run of heads of `_projections`, as `[batch, length, heads, dim]`."""
        (x, norm, residual), projections = entry, self._projections()
        names = tuple([projection.name for projection in projections])
        if not fusion.shares(self, names, x):
            x = x if norm is None else norm(x)
            return [run for each in projections for run in _split(getattr(self, each.name)(x), each, tables)]
        linears = [getattr(self, name) for name in names]
        heads = [run for each, linear in zip(projections, linears) for run in _counted(each, linear.weight.shape[0])]
        gammas = [gamma for each in projections for gamma in each.gammas]
        packed = fusion.run(x, norm, Step(linears), residual=residual)
        return list(split_heads(packed, tuple(heads), tuple(gammas), *tables))

    def _qkv(self, entry: Entry, tables: Tables, cache: Any, kwargs: dict[str, Any]) -> QKV:
        queries, keys, values = (heads.transpose(1, 2) for heads in self._project(entry, tables))
        if cache is not None:
            keys, values = self._update(cache, keys, values, kwargs)
        return QKV(queries, keys, values)

    def _update(self, cache: Any, keys: Tensor, values: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Add to the cache, and return all that it holds for this layer."""
        extra = {"kwargs": kwargs} if self._cache_argument == "cache" else {}
        return cache.update(keys, values, self.layer_idx, **extra)


_OPEN = 0  # as a number of heads: as many as the output has room for


def _counted(projection: Projected, features: int) -> tuple[Heads, ...]:
    """The projection's heads with their numbers, where its output has so many features."""
    counted = tuple([Heads(run.number or int(features) // run.dim, *run[1:]) for run in projection.heads])
    if sum([run.number * run.dim for run in counted]) != features:
        raise ValueError(f"{projection.name} gives {features} features, which do not fit its heads; see the config")
    return counted


def _split(output: Tensor, projection: Projected, tables: Tables) -> tuple[Tensor, ...]:
    """The heads of one linear that has run on its own."""
    heads = _counted(projection, output.shape[2])
    if not any(run.rotated for run in heads):
        return (output.unflatten(2, (heads[0].number, heads[0].dim)),)
    return split_heads(output, heads, projection.gammas, *tables)


class LatentAttention(Attention):
    """DeepSeek's: keys and values are expanded from a latent vector, and all heads share the keys' rotated part."""

    qk_head_dim: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    kv_lora_rank: int
    q_lora_rank: int | None
    kv_a_layernorm: nn.Module
    kv_b_proj: nn.Module

    @classmethod
    def stands_in_for(cls, original: type) -> list[tuple[object, str]]:
        return [*super().stands_in_for(original), (original, "expand_kv")]

    def _table_width(self) -> int:
        return self.qk_rope_head_dim

    def _queries(self, name: str) -> Projected:
        heads = Heads(_OPEN, self.qk_head_dim, self.qk_rope_head_dim, self.config.rope_interleave)
        return Projected(name, (heads,), (None,))

    def _projections(self) -> tuple[Projected, ...]:
        rotated = Heads(1, self.qk_rope_head_dim, self.qk_rope_head_dim, self.config.rope_interleave)
        latent = Projected("kv_a_proj_with_mqa", (Heads(1, self.kv_lora_rank), rotated), (None, None))
        if self.q_lora_rank is None:
            return self._queries("q_proj"), latent
        return Projected("q_a_proj", (Heads(1, self.q_lora_rank),), (None,)), latent

    def _qkv(self, entry: Entry, tables: Tables, cache: Any, kwargs: dict[str, Any]) -> QKV:
        if self.config.rope_interleave:  # it reads the first half of each table only
            pairs = self.qk_rope_head_dim // 2
            tables = Tables(tables.cos[..., :pairs], tables.sin[..., :pairs])
        queries, latent, rotated = self._project(entry, tables)
        if self.q_lora_rank is not None:
            expanded = _normed_linear(queries.squeeze(2), self.q_a_layernorm, self.q_b_proj)
            (queries,) = _split(expanded, self._queries("q_b_proj"), tables)
        if cache is None:
            expanded = _normed_linear(latent.squeeze(2), self.kv_a_layernorm, self.kv_b_proj)
        else:
            latent = self.kv_a_layernorm(latent.squeeze(2)).unsqueeze(1)
            latent, rotated = self._update(cache, latent, rotated.transpose(1, 2), kwargs)
            expanded, rotated = self.kv_b_proj(latent).squeeze(1), rotated.transpose(1, 2)
        by_head = expanded.unflatten(2, (-1, self.qk_nope_head_dim + self.v_head_dim))
        keys, values = latent_heads(by_head, rotated, self.qk_nope_head_dim)
        return QKV(queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2))


def _normed_linear(x: Tensor, norm: Any, linear: Any) -> Tensor:
    if fusion.can_bypass_norm(norm) and fusion.linear_obstacle(linear) is None:
        return fusion.run(x, norm, Step((linear,)))
    return linear(norm(x))
