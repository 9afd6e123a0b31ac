"""The shape of a model's KV cache, and the part of it that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout import configs, dtypes


@dataclass(frozen=True, kw_only=True)
class KVLayout:
    """The whole model's KV cache. Build one with `attention`, `mla` or `from_config`.

    Draft layers take the ids after the model's own, live on the last PP stage, and may exist on
    one side of a hand-off only. `model` is any name; both sides must give the same, or one
    side's must be the other's `architecture`, for engines that name a model in different ways.
    """

    kinds: tuple[str, ...]
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    page_size: int
    draft_layers: int = 0
    model: str | None = None
    architecture: str | None = None

    @classmethod
    def attention(
        cls,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: Any,
        page_size: int,
        draft_layers: int = 0,
        model: str | None = None,
        architecture: str | None = None,
    ) -> KVLayout:
        """MHA or GQA: a K and a V buffer for each layer."""
        return cls(
            kinds=("k", "v"),
            layers=layers,
            kv_heads=kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            page_size=page_size,
            draft_layers=draft_layers,
            model=model,
            architecture=architecture,
        )

    @classmethod
    def mla(
        cls,
        *,
        layers: int,
        latent_dim: int,
        dtype: Any,
        page_size: int,
        draft_layers: int = 0,
        model: str | None = None,
        architecture: str | None = None,
    ) -> KVLayout:
        """MLA: one latent buffer for each layer, held whole by every TP rank."""
        return cls(
            kinds=("latent",),
            layers=layers,
            kv_heads=1,
            head_dim=limits.integer("latent_dim", latent_dim, 1),
            dtype=dtype,
            page_size=page_size,
            draft_layers=draft_layers,
            model=model,
            architecture=architecture,
        )

    @classmethod
    def from_config(
        cls, config: Any, *, page_size: int, dtype: Any = None, model: str | None = None
    ) -> KVLayout:
        """From a transformers config, its dict, its config.json, or a folder that has one.

        `dtype` is the cache's, by default that of the weights. A model that keeps more than
        attention's or MLA's plain cache is refused.
        """
        sizes = configs.sizes_of(config, dtype)
        build = cls.mla if "latent_dim" in sizes else cls.attention
        return build(**sizes, page_size=page_size, model=model)

    def __post_init__(self) -> None:
        _normalize(
            self,
            layers=limits.integer("layers", self.layers, 1, limits.LAYERS),
            kv_heads=limits.integer("kv_heads", self.kv_heads, 1),
            head_dim=limits.integer("head_dim", self.head_dim, 1),
            dtype=dtypes.name_of(self.dtype),
            page_size=limits.integer("page_size", self.page_size, 1, limits.TOKENS_PER_ROOM),
            draft_layers=limits.integer("draft_layers", self.draft_layers, 0, limits.LAYERS),
            model=limits.label("model", self.model),
            architecture=limits.label("architecture", self.architecture),
        )


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One member of an instance's DP x PP x TP grid.

    `layers` is the range of global layer ids on this PP stage; by default, an even split.
    """

    tp: int = 0
    tp_size: int = 1
    pp: int = 0
    pp_size: int = 1
    dp: int = 0
    dp_size: int = 1
    layers: range | None = None

    def __post_init__(self) -> None:
        for axis in ("tp", "pp", "dp"):
            size = limits.integer(f"{axis}_size", getattr(self, f"{axis}_size"), 1)
            index = limits.integer(axis, getattr(self, axis))
            if index >= size:
                raise UsageError(f"{axis}={index} does not exist where {axis}_size={size}")
            _normalize(self, **{axis: index, f"{axis}_size": size})
        ranks = self.tp_size * self.pp_size * self.dp_size
        limits.integer("the number of ranks in an instance", ranks, 1, limits.RANKS_PER_INSTANCE)
        if self.layers is not None:
            check_range("layers", self.layers)


def check_range(what: str, value: object) -> range:
    if not isinstance(value, range) or value.step != 1 or not 0 <= value.start < value.stop:
        raise UsageError(f"{what} must be a non-empty range of ids with step 1, not {value!r}")
    return value


def layers_of(layout: KVLayout, rank: Rank) -> range:
    """The global ids of the layers that `rank` holds, draft layers included."""
    own = rank.layers
    if own is None:
        if rank.pp_size > layout.layers:
            raise UsageError(f"{layout.layers} layers can't fill {rank.pp_size} PP stages")
        own = _share(layout.layers, rank.pp, rank.pp_size)
    with_drafts = layout.layers + layout.draft_layers
    if own.stop > with_drafts:
        raise UsageError(f"the rank's layers are {own}, but the layout has {with_drafts} layers")
    return range(own.start, with_drafts) if own.stop == layout.layers else own


def heads_of(total_heads: int, rank: Rank) -> range:
    """The heads that `rank` holds. With more ranks than heads, neighbours hold the same one."""
    share = _share(total_heads, rank.tp, rank.tp_size)
    return share or range(share.start, share.start + 1)


def _share(total: int, index: int, parts: int) -> range:
    return range(index * total // parts, (index + 1) * total // parts)


def _normalize(frozen: object, **values: object) -> None:
    for field, value in values.items():
        object.__setattr__(frozen, field, value)
