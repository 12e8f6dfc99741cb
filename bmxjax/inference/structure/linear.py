"""Find, from a model's graph, the parameters in which its log density is quadratic."""

import math
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro import distributions as dist

from bmxjax._compiler.graph import Source
from bmxjax._compiler.polynomial_degree import compute_degree
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.chunking import row_types
from bmxjax.inference.engine.marginalization import LinearParameters, Surrogate
from bmxjax.inference.engine.prior_draws import draw_parameters
from bmxjax.inference.engine.problem import build_placeholders
from bmxjax.inference.engine.reparameterization import count_bounds
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.correlated import is_correlated
from bmxjax.likelihoods.normal import NormalLikelihood
from bmxjax.models.data.dataset import Data
from bmxjax.models.priors.distributions import bijection, get_location_scale, is_normal, unwrapped
from bmxjax.models.priors.prior import Prior, list_aliases

# Each value of the collapsed density takes about rows * coefficients^2 operations. A few
# coefficients are always worth it, and so are those of a process.
_MAX_OPERATIONS, _FEW_COEFFICIENTS = 2**26, 16
_MAX_PROJECTED = 12
# The narrowest 3% of a projected prior spans at least this share of its central 80%. Less will do
# if it has a bound, near which an offset has a log scale.
_MIN_WIDTHS = {False: 2e-3, True: 2e-4}
# It stands for no bound, and keeps gradients finite in float32.
_FAR_BOUND = 1e30


def find_linear_parameters(
    likelihood: Likelihood, prior: Prior, data: Data, row_count: int
) -> LinearParameters | None:
    """Return as many as can be solved for together, those with normal priors first."""
    if likelihood.host_functions or likelihood.is_opaque:
        return None
    likelihood = likelihood.with_gradient_masks(Source.NONE)
    params, row = build_placeholders(prior, likelihood, data), row_types(likelihood.rows(data))
    term = TracedFunction.trace(partial(likelihood.term, data), params, row).graph
    links = {link.name: link for link in prior.links}
    sizes = {name: math.prod(prior.shapes[name]) for name in prior.names}
    normal = {name for name, distribution in prior.items() if is_normal(distribution)}
    forms = {
        name: TracedFunction.trace(
            lambda p, _, name=name: get_location_scale(prior.conditional(name, p)), params, None
        ).graph
        for name in normal & links.keys()
    }

    def is_solvable(names: Collection[str]) -> bool:
        count = sum(sizes[name] for name in names)
        children = [name for name, link in links.items() if link.parents & set(names)]
        degrees = [compute_degree(forms[name], names) for name in children if name in forms]
        return (
            compute_degree(term, names, almost_everywhere=True)[0] <= 2
            and not any(any(compute_degree(k.graph, names)) for k in likelihood.kernels)
            and all(name in names for name in children)
            and all(location <= 1 and scale == 0 for location, scale in degrees)
            and (
                count <= _FEW_COEFFICIENTS
                or bool(likelihood.scales)
                or row_count * count**2 <= _MAX_OPERATIONS
            )
            and sum(sizes[name] for name in names if name not in normal) <= _MAX_PROJECTED
        )

    candidates = [
        name
        for name, distribution in prior.items()
        if name in normal or (name not in links and not unwrapped(distribution).event_shape)
    ]
    candidates.sort(key=lambda name: (name not in normal, -sizes[name]))
    draw = cache(partial(_draw_flat, prior))
    chosen: list[str] = []

    def is_addable(name: str) -> bool:
        is_bounded = bool(count_bounds(prior.subset([name])).any())
        return is_solvable([*chosen, name]) and (
            name in normal or _is_smooth(draw()[name], is_bounded)
        )

    # A parent qualifies only after its children.
    while name := next(filter(is_addable, candidates), None):
        chosen.append(name)
        candidates.remove(name)
    if not chosen or normal >= set(chosen) == set(prior.names):
        return None
    aliases, projected = list_aliases(prior.names), prior.subset(set(chosen) - normal)
    regression = None
    if isinstance(likelihood, NormalLikelihood) and not is_correlated(likelihood, data):
        is_wide = sum(sizes[name] for name in chosen) > _FEW_COEFFICIENTS
        regression = (likelihood.anonymous(prior.names), data) if is_wide else None
    return LinearParameters(
        tuple(aliases[name] for name in prior.names if name in normal and name in chosen),
        tuple(aliases[name] for name in projected.names),
        _fit_surrogate(projected, draw),
        regression,
    )


def list_nonlinear_parameters(likelihood: Likelihood, names: Collection[str]) -> list[str]:
    """Return those of the parameters that some function of the model is not affine in."""
    graphs = [program.graph for program in (*likelihood.programs, *likelihood.kernels)]
    return [
        name
        for name in names
        if likelihood.host_functions
        or any(degree > 1 for graph in graphs for degree in compute_degree(graph, [name], True))
    ]


def _draw_flat(prior: Prior) -> dict[str, Float[np.ndarray, "draws size"]]:
    """Return the same draws for every seed, in chunks of the size that is already compiled."""
    rng = np.random.default_rng(0)
    chunks = [draw_parameters(prior, rng, 64) for _ in range(8)]
    joined = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in prior.names}
    return {name: np.nan_to_num(v).reshape(len(v), v[0].size) for name, v in joined.items()}


def _is_smooth(draws: Float[np.ndarray, "draws size"], is_bounded: bool) -> bool:
    """Return whether a prior has no spike. Proposals for an offset would not know of one."""
    ordered, window = np.sort(draws, axis=0), len(draws) // 32
    narrowest = (ordered[window:] - ordered[:-window]).min(axis=0)
    spread = ordered[-len(draws) // 10] - ordered[len(draws) // 10]
    return bool((narrowest > _MIN_WIDTHS[is_bounded] * spread).all())


def _fit_surrogate(projected: Prior, draw: Callable[[], dict[str, np.ndarray]]) -> Surrogate:
    columns = [np.zeros((4, 0))]
    for name, distribution in projected.items():
        draws = draw()[name][:64]
        sd = np.clip(np.ptp(draws, axis=0), 1 / _FAR_BOUND, _FAR_BOUND)
        bounds = _find_bounds(distribution).reshape(2, -1)
        columns.append(np.vstack([np.median(draws, axis=0), sd, bounds]))
    return Surrogate(*np.hstack(columns))


def _find_bounds(distribution: dist.Distribution) -> Any:
    """A transformed distribution's stated support can be wider than its real one."""
    ends = jnp.stack([jnp.full(distribution.shape(), end) for end in (-jnp.inf, jnp.inf)])
    return np.clip(
        np.sort(jax.vmap(bijection(distribution))(ends), axis=0), -_FAR_BOUND, _FAR_BOUND
    )
