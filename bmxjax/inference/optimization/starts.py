"""Start points for optimisation, made from draws of the prior."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bmxjax._runtime.backends import Tensor, get_backend
from bmxjax.models.priors.prior import Params, Prior

Vector = Float[Tensor, " d"]
Positions = Float[Tensor, "d count"]

# The length of L-BFGS's first step, in the prior's sds. A longer one can leap out of a steep basin.
FIRST_STEP_LENGTH = 0.05
_MAX_COORDINATE = 30.0


def measure_prior(draws: Positions) -> tuple[Vector, Vector]:
    """Return the median of draws from the prior, and half of their central 68% range."""
    xp, count = get_backend(draws).xp, draws.shape[1]
    ordered = xp.sort(_replace_overflow(draws), axis=1)
    low, median, high = (ordered[:, index] for index in (count // 6, count // 2, -count // 6))
    return median, xp.where(high > low, (high - low) / 2, 1.0)


def generate_candidates(draws: Positions, median: Vector, spread: Vector) -> Positions:
    """Return possible starts, one for each draw from the prior.

    Under a vague prior most draws overflow a model, so a quarter are drawn toward the prior's
    median and a quarter lie near the origin.
    """
    xp, count, draws = get_backend(draws).xp, draws.shape[1], _replace_overflow(draws)
    factors, kinds = np.geomspace(0.5, 1e-3, count)[None], np.arange(count)[None] % 4
    offsets = draws - median[:, None]
    small = xp.clip(offsets / spread[:, None], -2, 2) * factors**0.5
    return xp.where(
        kinds == 2, median[:, None] + factors * offsets, xp.where(kinds == 3, small, draws)
    )


def select_starts(
    candidates: Positions, values: Float[Tensor, " candidates"], spread: Vector, count: int
) -> Positions:
    """Take half by objective value. They tend to share a basin, so the rest are far apart."""
    backend = get_backend(candidates)
    xp, standard, best_count = backend.xp, candidates / spread[:, None], (count + 1) // 2

    def add_start(rank: Tensor, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        chosen, gaps = carry
        index = xp.where(rank < best_count, chosen[rank], gaps.argmax())
        distances = abs(standard - standard[:, index, None]).sum(axis=0)
        return backend.put(chosen, rank, index, True), xp.minimum(gaps, distances)

    carry = xp.argsort(-values, stable=True)[:count], xp.where(values > -xp.inf, xp.inf, -1.0)
    return candidates[:, backend.fori_loop(count, add_start, carry)[0]]


def compute_initial_position(prior: Prior, init: Params, default: Vector) -> Vector:
    """Return the position of `init`, taking the parameters that it lacks from `default`."""
    given = {name: jnp.asarray(init[name], float) for name in prior.names if name in init}
    return prior.unconstrain(prior.constrain(jnp.asarray(default))[0] | given)


def require_supported(prior: Prior, init: Params) -> None:
    """Raise unless each value of `init` is inside the support of its prior."""
    params = prior.constrain(jnp.zeros(prior.size))[0]
    for name in filter(init.__contains__, prior.names):
        params[name], marginal = jnp.asarray(init[name], float), prior.subset([name])
        if not jnp.isfinite(
            marginal.log_density(params, float) + marginal.unconstrain(params)
        ).all():
            raise ValueError(
                f"init[{name!r}] is {init[name]}; it must lie inside its prior's support."
            )


def _replace_overflow(draws: Positions) -> Positions:
    xp = get_backend(draws).xp
    return xp.nan_to_num(draws, nan=0.0, posinf=_MAX_COORDINATE, neginf=-_MAX_COORDINATE)
