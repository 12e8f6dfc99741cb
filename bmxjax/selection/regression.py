"""A selection problem, and the choice of the method that solves it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro import distributions as dist

from bmxjax.kernels.sweep import least_pivot
from bmxjax.models.data.validation import listing as names_of
from bmxjax.selection import slabs
from bmxjax.selection.bic import weigh_by_bic
from bmxjax.selection.conjugate.least_squares import fit_models
from bmxjax.selection.conjugate.posterior import Conjugate, Ensemble
from bmxjax.selection.design.collinearity import require_resolvable
from bmxjax.selection.design.matrix import Design
from bmxjax.selection.enumeration import planning
from bmxjax.selection.enumeration.single_response import enumerate_models
from bmxjax.selection.estimates import SelectionEstimates
from bmxjax.selection.families import FAMILIES, Observations
from bmxjax.selection.gibbs import chains
from bmxjax.selection.gibbs.collapsed import CollapsedSampler
from bmxjax.selection.gibbs.joint_sampler import JointSampler
from bmxjax.selection.gibbs.slab_density import SlabDensity
from bmxjax.selection.space import Space

if TYPE_CHECKING:
    from bmxjax.selection.design.reading import Table

# "auto" enumerates if that takes one core no longer than this, as it does for 27 plain terms.
_SECONDS_TO_ENUMERATE = 4.0


@dataclass(frozen=True)
class Regression:
    """`is_validated` skips the checks of the design, for a result that is only computed again."""

    table: "Table"
    slab: slabs.Slab | dist.Distribution
    is_validated: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.slab, slabs.Slab | dist.Distribution):
            raise TypeError(
                "slab must be one of bmxjax.slabs, such as ZellnerSiow(), or a NumPyro "
                f"distribution; got {self.slab!r}."
            )
        suitable = isinstance(self.slab, slabs.Normal | dist.Distribution) or self.is_gaussian
        suitable |= self.slab == slabs.BIC() and self.table.family != "negative_binomial"
        if not suitable:
            raise ValueError(
                f"The slab {self.slab} is for family='gaussian'. With family="
                f"{self.table.family!r}, use slabs.Normal(scale) or a NumPyro distribution."
            )

    @property
    def is_gaussian(self) -> bool:
        return self.table.observations is None

    @property
    def conjugate(self) -> Conjugate | None:
        if self.is_gaussian and isinstance(self.slab, slabs.Slab):
            return Conjugate(self.table.design, self.slab)
        return None

    @property
    def response_scale(self) -> tuple[float, float]:
        """The origin and unit of the standard linear predictor, in the data's units."""
        design = self.table.design
        return (design.means[-1], design.norms[-1]) if self.is_gaussian else (0.0, 1.0)

    @property
    def units(self) -> Float[np.ndarray, " p"]:
        """What a standard coefficient of 1 is in the data's units."""
        return self.response_scale[1] / self.table.design.norms[:-1]

    def solve(
        self, space: Space, method: str, settings: chains.Settings, rng: np.random.Generator
    ) -> SelectionEstimates:
        problem, design = self.conjugate, self.table.design
        family, rows = self.table.family, self.table.observations
        self._require_possible(space)
        if rows is not None and self.slab == slabs.BIC():
            if method == "gibbs":
                raise ValueError(f"With family={family!r}, slabs.BIC() needs method='enumerate'.")
            return weigh_by_bic(design, FAMILIES[family], rows, space, settings, rng)
        if problem is None:
            if method == "enumerate":
                raise ValueError(
                    "method='enumerate' needs family='gaussian' and one of bmxjax.slabs, for which "
                    "the evidence has a formula. Use method='gibbs'."
                )
            return chains.run(self._joint_sampler(space, settings.chains, rng), settings, rng)
        return solve_conjugate(problem, space, method, settings, rng)

    def shared_plan(self, space: Space, method: str) -> planning.Plan | None:
        """Return how to enumerate for many responses to these predictors, or None to sample."""
        self._require_possible(space)
        if (problem := self.conjugate) is None:
            return None
        _require_regular(problem, space)
        return _plan(problem, space, method, once=False)

    def _require_possible(self, space: Space) -> None:
        if self.is_validated:
            return
        if isinstance(self.slab, slabs.Slab) and not isinstance(self.slab, slabs.Normal):
            _require_resolvable(self.table.design, space, np.dtype(float))
            _require_possible_terms(self.table.design, space)

    def density(self) -> SlabDensity:
        """Return the slab of a regression that is not conjugate."""
        if isinstance(self.slab, slabs.Normal):
            design = self.table.design
            unit = 1 / (self.slab.scale * np.sqrt(design.weight - 1))
            return SlabDensity.of(dist.Normal(), np.full(design.p, unit))
        return SlabDensity.of(self.slab, self.units)

    def _joint_sampler(self, space: Space, count: int, rng: np.random.Generator) -> JointSampler:
        design, observations = self.table.design, self.table.observations
        if observations is None:
            ones = np.ones(design.root.shape[1])
            observations = Observations(design.root[-1], ones, 0 * ones, ones)
            if (size := space.terms.widths[space.always].sum()) > design.n - 2:
                raise ValueError(
                    f"{size} columns are always in, but {design.n} rows allow {design.n - 2}."
                )
        family = FAMILIES[self.table.family]
        return JointSampler(design, family, observations, self.density(), space, count, rng)


def solve_conjugate(
    problem: Conjugate,
    space: Space,
    method: str,
    settings: chains.Settings,
    rng: np.random.Generator,
) -> SelectionEstimates:
    _require_regular(problem, space)
    only, normals = space.terms.models(space.always[None]), settings.normals
    if space.largest == 0:
        ensemble = Ensemble(problem, lambda: only.repeat(normals, axis=0), rng)
        inclusion, one = space.always.astype(float), np.ones(1)
        total = problem.assess(only).log_bayes_factors[0]
        return SelectionEstimates(
            "enumerate", inclusion, 0 * inclusion, one, lambda _: (only, one), ensemble, [], total
        )
    if plan := _plan(problem, space, method, once=True):
        return enumerate_models(problem, space, plan, settings, rng)
    if problem.evidence().ridge is None and (dtype := jnp.result_type(float)) != np.float64:
        _require_resolvable(problem.design, space, dtype)
    return chains.run(CollapsedSampler(problem, space, settings.chains, rng), settings, rng)


def _plan(problem: Conjugate, space: Space, method: str, once: bool) -> planning.Plan | None:
    if method == "gibbs":
        return None
    plan = planning.plan(
        problem, space, _SECONDS_TO_ENUMERATE if method == "auto" else np.inf, once
    )
    if plan is None and method == "enumerate":
        raise ValueError(
            f"{space.optional.sum()} terms make too many models to enumerate. The limit is "
            f"34 plain terms, or 20 factors, in at most {planning.MAX_COLUMNS} columns. Use "
            "method='gibbs', or give the model prior a max_size."
        )
    return plan


def _require_resolvable(design: Design, space: Space, dtype: np.dtype) -> None:
    is_used = (space.always | space.optional)[space.terms.of_column]
    require_resolvable(design, space.terms.columns, least_pivot(dtype), is_used)


def _require_possible_terms(design: Design, space: Space) -> None:
    """Refuse a term whose coding is singular: its probability of 0 would pass for evidence."""
    terms = space.terms
    is_interaction = np.isin(np.arange(len(terms.names)), terms.needs[:, 0])
    for term in np.flatnonzero(space.optional & ((terms.widths > 1) | is_interaction)):
        model = terms.models(terms.with_parents(np.arange(len(terms.names)) == term)[None])
        if model.size < design.n and fit_models(design.root, None, model).log_weights[0] < 0:
            raise ValueError(
                f"No model can hold {terms.names[term]!r}: its columns are linearly dependent, "
                "with the intercept and any main effects. If a level or a combination of levels "
                "has no rows with any weight, merge levels; give a spline constraints='center'; "
                "or use slabs.Normal()."
            )


def _require_regular(problem: Conjugate, space: Space) -> None:
    model = space.terms.models(space.always[None])
    if model.size and problem.assess(model).log_bayes_factors[0] == -np.inf:
        names = names_of(space.terms.named(space.always))
        raise ValueError(
            f"No model can hold all of {names}: their columns are linearly dependent, or too "
            f"many for {problem.design.n} rows. Drop one, or use slabs.Normal()."
        )
