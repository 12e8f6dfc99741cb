"""The few terms that a chain may move in one round, so that a step's cost does not grow with p.

A working set has the terms in the model, and each other term with its own chance. That is a Gibbs
step on an auxiliary variable: given the set, the posterior is confined to it, with each term's odds
divided by its chance. So any chances give the right answer, and good ones give it sooner.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bmxjax.selection.space import Models, Space, packed, padded_indices, rounded_up

# The last two slots are for the intercept and the response.
RESERVED = 2
_SPARE_SDS = 5.5


class Layout(NamedTuple):
    """A working set, with a slot for each column. A term's values are in its first slot.

    Attributes:
        columns: The design's column, or -1.
        widths: The number of columns of an optional term, and elsewhere 0.
        paces: How often to try a term, relative to the others.
        groups: The slots of each term of several columns, padded with -1.
        needs: 1 where a row's term needs a column's. The last slot stands for an absent one.
    """

    columns: Int[Any, " slots"]
    active: Bool[Any, " slots"]
    widths: Int[Any, " slots"]
    log_odds: Float[Any, " slots"]
    paces: Float[Any, " slots"]
    groups: Int[Any, "groups widest"] | None
    needs: Float[Any, "slots slots"] | None

    def movable(self, active: Bool[Array, " slots"]) -> Bool[Array, " slots"]:
        """Return the terms that can enter or leave and keep every interaction's parts."""
        if self.needs is None:
            return self.widths > 0
        dot = partial(jnp.dot, precision="highest")
        blocked = jnp.where(active, dot(active, self.needs), dot(self.needs, ~active))
        return (self.widths > 0) & (blocked == 0)

    def models(self, active: Bool[np.ndarray, "chains slots"]) -> Models:
        """Return the columns that are active in each chain of a batch."""
        return packed(np.where(active, self.columns, -1))


class Sizing(NamedTuple):
    """A term's chance is its probability times a boost, plus a share of some `explorers`."""

    least_slots: int
    least_boost: float
    most_boost: float
    explorers: float


class WorkingSets:
    def __init__(self, space: Space, sizing: Sizing) -> None:
        self.space, self.sizing = space, sizing
        self._whole = int(space.terms.widths[space.log_odds > -np.inf].sum()) + RESERVED
        self.slots, self.paces = 0, np.ones(len(space.always))
        self._set((space.log_odds > -np.inf).astype(float))
        if self._whole <= sizing.least_slots:
            self.slots = min(sizing.least_slots, -(-self._whole // 4) * 4)

    @property
    def thinned(self) -> bool:
        return self.slots < self._whole

    def adapt(
        self,
        screening_score: Float[np.ndarray, " terms"],
        probabilities: np.ndarray,
        errors: np.ndarray,
    ) -> None:
        """Set the chances from how probable each term might be, and has been so far."""
        space, sizing = self.space, self.sizing
        # A term that is nearly always in would use up steps in leaving and coming back.
        doubts = np.sqrt(np.abs(probabilities * (1 - probabilities)))
        self.paces = np.clip(np.maximum(4 * doubts, 2 * errors / (errors.max() + 1e-300)), 0.25, 2)
        if not self.thinned:
            return
        screening_score = space.terms.with_parents(np.maximum(screening_score, probabilities))
        floor, widths = sizing.explorers / space.optional.sum(), space.terms.widths

        def chances(boost: float) -> np.ndarray:
            values = boost * screening_score + floor
            return np.where(space.optional, np.where(values > 0.9, 1, values), space.always)

        def needed(boost: float) -> float:
            present = 1 - (1 - chances(boost)) * (1 - probabilities)
            spread = np.sqrt(widths**2 @ (present * (1 - present)))
            return widths @ present + _SPARE_SDS * spread + RESERVED

        # Room to spare when the buffer grows saves compiling again as the estimates settle.
        if needed(sizing.least_boost) > self.slots:
            self.slots = max(sizing.least_slots, rounded_up(int(needed(1.5 * sizing.least_boost))))
        low, high = sizing.least_boost, sizing.most_boost
        for _ in range(8):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if needed(middle) <= self.slots else (low, middle)
        self._set(chances(low) if self.thinned else 1.0 * (space.log_odds > -np.inf))

    def draw(self, models: Models, rng: np.random.Generator) -> tuple[Layout, np.ndarray]:
        """Return a working set for each chain, and the term in each slot."""
        terms, chains, count = self.space.terms, len(models), len(self.chances)
        offsets = np.arange(chains)[:, None] * count
        included = (offsets + terms.of_column[models])[models >= 0]
        # A Poisson process picks each term with its chance, at a cost that is free of p.
        hits = rng.poisson(self._hazards[-1], chains)
        picked = np.searchsorted(
            self._hazards, rng.uniform(0, self._hazards[-1], hits.sum()), "right"
        )
        keys = np.unique(
            np.concatenate(
                [included, (offsets + self._certain).ravel(), np.repeat(offsets, hits) + picked]
            )
        )
        chain, term = np.divmod(keys, count)
        widths = terms.widths[term]
        sizes = np.bincount(chain, widths, chains).astype(int)
        if sizes.max() + RESERVED > self.slots:
            self.slots = rounded_up(sizes.max() + RESERVED)
        used = np.arange(self.slots) < sizes[:, None]

        def spread(values: np.ndarray, padding: Any) -> np.ndarray:
            result = np.full(used.shape, padding)
            result[used] = np.repeat(values, widths)
            return result

        first = widths.cumsum() - widths - (sizes.cumsum() - sizes)[chain]
        in_slot, within = spread(term, -1), np.arange(self.slots) - spread(first, -1)
        leads = (within == 0) & self.space.optional[in_slot]
        active = np.zeros(len(keys), bool)
        active[np.searchsorted(keys, included)] = True
        layout = Layout(
            np.where(used, terms.starts[in_slot] + within, -1).astype(np.int32),
            spread(active, False),
            np.where(leads, terms.widths[in_slot], 0).astype(np.int32),
            np.where(leads, self._log_odds[in_slot], 0.0),
            self.paces[in_slot],
            None,
            None,
        )
        needs = self._needs(chain, term, first, chains) if len(terms.needs) else None
        return layout._replace(groups=self._groups(layout.widths), needs=needs), in_slot

    def _set(self, chances: Float[np.ndarray, " terms"]) -> None:
        self.chances, self._certain = chances, np.flatnonzero(chances == 1)
        self._hazards = np.cumsum(-np.log1p(-np.where(chances == 1, 0, chances)))
        self._log_odds = self.space.log_odds - np.log(np.where(chances > 0, chances, 1))
        self._group_widths = self.space.terms.widths[
            self.space.optional & (self.space.terms.widths > 1)
        ]

    def _groups(self, widths: Int[np.ndarray, "chains slots"]) -> np.ndarray | None:
        if not len(self._group_widths):
            return None
        most = min(len(self._group_widths), self.slots // self._group_widths.min())
        leads, within = padded_indices(widths > 1, most), np.arange(self._group_widths.max())
        lengths = np.take_along_axis(widths, leads, axis=1)
        return np.where(within < lengths[..., None], leads[..., None] + within, -1).astype(np.int32)

    def _needs(
        self, chain: np.ndarray, term: np.ndarray, first: np.ndarray, chains: int
    ) -> np.ndarray:
        slot = np.full((chains, len(self.chances)), -1)
        slot[chain, term] = first
        needs = np.zeros((chains, self.slots, self.slots), np.float32)
        needs[np.arange(chains)[:, None], *slot[:, self.space.terms.needs.T].swapaxes(0, 1)] = 1
        return needs
