"""The search behind `optimize`: from many starts, with any optimiser, in traceable code."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bmxjax._compiler.graph import Source
from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.backends import TRACED
from bmxjax._runtime.chunking import map_active
from bmxjax.inference.engine.evaluation import FAST_MATH_OPTIONS, Points
from bmxjax.inference.engine.prior_draws import trace_prior
from bmxjax.inference.optimization import starts
from bmxjax.inference.optimization.lbfgs import maximize_lbfgs
from bmxjax.inference.optimization.modes import refine_distinct
from bmxjax.inference.optimization.polishing import Maximum, Vector, polish_maximum
from bmxjax.inference.unconstrained import Unconstrained, hoisted, plain
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.correlated import is_correlated
from bmxjax.likelihoods.row_validation import UNOPTIMISED
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import Numbers
from bmxjax.models.priors.prior import Params, Prior

_MAX_MAXIMA = 8
# Starts are evaluated together up to this many rows in all.
_BLOCK_ROWS = 2**13
_CANDIDATES_PER_START, _MIN_CANDIDATES = 8, 32
# With several times these rows, the starts are optimised on a sample of them.
_SAMPLED_ROWS, _ROWS_PER_PARAMETER, _MIN_SAVING = 1024, 64, 4
_FIRST_TOLERANCE = 0.01
# No polishing is expected to make up for a log density this far below the best.
_MAX_DEFICIT = 20.0


class Declaration(NamedTuple):
    """Everything that a mode depends on."""

    prior: Prior
    likelihoods: list[Likelihood]
    probabilities: Float[Numbers, " models"]
    data: Data

    @property
    def is_divisible(self) -> bool:
        """Whether some of the rows can stand for them all."""
        correlated = any(is_correlated(likelihood, self.data) for likelihood in self.likelihoods)
        return self.data.layout is None and not correlated

    def on_rows(self, rows: Int[Numbers, " count"]) -> Declaration:
        data = jax.tree.map(lambda column: column[rows] if column.ndim else column, self.data)
        return self._replace(data=data)


class SearchOptions(NamedTuple):
    """The options of a search. Each has code of its own."""

    jacobian: bool
    starts: int
    steps: int
    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None
    polish: bool = True
    use_fast_math: bool = False


def find_maxima(
    declaration: Declaration, init: Params, key: PRNGKeyArray, options: SearchOptions, eager: bool
) -> Maximum:
    """Return distinct modes, the highest first, padded with values of -inf.

    Compiler options need an outermost `jit`, so only an `eager` call can use fast math.
    """
    if not eager:
        declaration, init = jax.lax.stop_gradient((declaration, init))
    draw = _draw_candidates_unoptimized if eager else _draw_candidates_optimized
    drawn = (
        draw(declaration.prior, init, key, options.starts)
        if declaration.prior.size
        else (None, None)
    )
    find = _find_with_fast_math if options.use_fast_math and on_cpu() else _find_without_fast_math
    return find(declaration, *drawn, bool(init), key, options)


def _find_maxima(
    declaration: Declaration,
    candidates: Float[Array, "d candidates"],
    spread: Vector,
    keep_first: Array,
    key: PRNGKeyArray,
    options: SearchOptions,
) -> Maximum:
    if not declaration.prior.size:
        value = plain(*declaration).log_density(jnp.zeros(0))[None]
        distance = jnp.where(value > -jnp.inf, 0.0, jnp.inf)
        return Maximum(jnp.zeros((1, 0)), value, distance, jnp.zeros((1, 0, 0)))
    masked = [
        likelihood.with_gradient_masks(Source.PARAMETERS) for likelihood in declaration.likelihoods
    ]
    declaration, n = declaration._replace(likelihoods=masked), len(declaration.data.y)
    whole = part = hoisted(*declaration, options.use_fast_math)
    count, weight, sample = max(_SAMPLED_ROWS, _ROWS_PER_PARAMETER * whole.size), 1.0, declaration
    if n >= _MIN_SAVING * count and declaration.is_divisible:
        sample = declaration.on_rows(
            np.sort(np.random.default_rng(0).choice(n, count, replace=False))
        )
        part, weight = hoisted(*sample, options.use_fast_math), n / count

    def get_density(step: Array) -> tuple[Unconstrained, float]:
        """Return the density that one step sees, and how many rows each of its own stands for."""
        if options.batch_size is None:
            return whole, 1.0
        rows = jax.random.choice(jax.random.fold_in(key, step), n, (options.batch_size,))
        return plain(*declaration.on_rows(rows)), n / options.batch_size

    # The Jacobian keeps an optimiser from sticking at a bound, but also hides a mode that is there.
    jacobians = options.jacobian | (options.polish & (jnp.arange(options.starts) % 2 == 0))
    block = max(1, _BLOCK_ROWS // len(sample.data.y)) if declaration.is_divisible else 1

    def maximize_model(model: Array) -> Float[Array, "starts d"]:
        """An improbable model of an average has no gradient, so each is maximised separately."""
        objective = partial(part.objective, model=model, weight=weight)
        values = map_active(partial(objective, jacobian=True), candidates.T, block, None)
        values = values.at[0].set(jnp.where(keep_first, jnp.inf, values[0]))
        first = starts.select_starts(candidates, values, spread, options.starts)
        if options.optimizer is not None:
            return jax.lax.map(
                partial(_run_optax, get_density, options, model), (first.T, jacobians)
            )

        def compute_gradient(positions: Array, active: Array) -> Points:
            evaluate = jax.value_and_grad(objective)
            lanes = positions.T, jacobians
            values, gradients = map_active(lambda lane: evaluate(*lane), lanes, block, active)
            return Points(positions, values, gradients.T)

        limits = starts.FIRST_STEP_LENGTH * spread, options.steps, _FIRST_TOLERANCE * weight**0.5
        return maximize_lbfgs(compute_gradient, first, *limits).position.T

    ends = jax.lax.map(maximize_model, jnp.arange(len(masked))).reshape(-1, whole.size)
    objective = partial(whole.objective, jacobian=options.jacobian)
    smooth = partial(plain(*sample).objective, jacobian=options.jacobian, weight=weight)
    # A sample's curvature is enough to find a mode, but not to weigh it.
    trusted = None if sample is declaration else 2 if options.polish and not options.jacobian else 1
    polish = partial(
        polish_maximum, objective, smooth, spread=spread, moves=options.polish, trusted=trusted
    )
    return _polish_distinct(ends, whole, polish, options.jacobian, weight)


def _run_optax(
    get_density: Callable[[Array], tuple[Unconstrained, float]],
    options: SearchOptions,
    model: Array,
    lane: tuple[Vector, Array],
) -> Vector:
    """Return where the user's optimiser ends. It stops short of a point that is not finite."""
    (start, jacobian), optimizer = lane, optax.with_extra_args_support(options.optimizer)

    def compute_loss(position: Vector, step: Array) -> Array:
        density, weight = get_density(step)
        return -density.objective(position, jacobian, model, weight)

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        previous, position, state, step, _ = carry
        loss, gradient = jax.value_and_grad(compute_loss)(position, step)
        known = {"value": loss, "grad": gradient, "value_fn": partial(compute_loss, step=step)}
        update, state = optimizer.update(gradient, state, position, **known)
        is_finite = jnp.isfinite(loss) & jnp.isfinite(gradient).all()
        return (
            jnp.where(is_finite, position, previous),
            position + update,
            state,
            step + 1,
            is_finite,
        )

    first = start, start, optimizer.init(start), jnp.asarray(0), jnp.asarray(True)
    return jax.lax.while_loop(lambda c: c[4] & (c[3] <= options.steps), advance, first)[0]


def _draw_candidates(
    prior: Prior, init: Params, key: PRNGKeyArray, start_count: int
) -> tuple[Float[Array, "d candidates"], Vector]:
    """Return possible starts, `init` the first, and the prior's spread."""
    count = max(_MIN_CANDIDATES, _CANDIDATES_PER_START * start_count)
    draws = trace_prior(prior, jax.random.key_data(key)[-2:], count)[1]
    median, spread = starts.measure_prior(draws)
    candidates = starts.generate_candidates(draws, median, spread)
    if init:
        candidates = candidates.at[:, 0].set(starts.compute_initial_position(prior, init, median))
    return candidates, spread


def _polish_distinct(
    ends: Float[Array, "ends d"],
    density: Unconstrained,
    polish: partial[Maximum],
    jacobian: bool,
    weight: float,
) -> Maximum:
    """Polish the best of the ends, until the rest lie at known modes or far below them.

    The ends come from one row in `weight`, which blurs their positions and their values.
    """
    count, margin = (
        min(_MAX_MAXIMA, len(ends)),
        _MAX_DEFICIT + 3 * (weight - 1) * (2 + density.size),
    )
    polish_once = jax.jit(polish)  # Traced once, for its types and for the loop.

    def add(maxima: Maximum, index: Array, rank: Array) -> tuple[Maximum, Array]:
        maximum = polish_once(ends[index])
        is_near = maximum.separation(ends - ends[index][None]) < weight**0.5
        same = maximum.separation(maxima.position - maximum.position[None]) < 1
        is_known = jnp.any(same & (maxima.value > maximum.value - 1e-6))
        maxima = maxima._replace(value=jnp.where(same & ~is_known, -jnp.inf, maxima.value))
        maximum = maximum._replace(value=jnp.where(is_known, -jnp.inf, maximum.value))
        return TRACED.put(maxima, rank, maximum), is_near

    def is_promising(maxima: Maximum, value: Array, rank: Array) -> Array:
        return (rank == 0) | ((rank < count) & (value > maxima.value.max() - margin))

    types = jax.eval_shape(polish_once, ends[0])
    empty = jax.tree.map(lambda t: jnp.zeros((count, *t.shape), t.dtype), types)
    empty = empty._replace(value=empty.value - jnp.inf)
    values = jax.lax.map(partial(density.objective, jacobian=jacobian), ends)
    maxima = refine_distinct(empty, values, add, is_promising)
    return jax.tree.map(lambda part: part[jnp.argsort(-maxima.value, stable=True)], maxima)


_draw_candidates_optimized = jax.jit(_draw_candidates, static_argnums=3)
_draw_candidates_unoptimized = jax.jit(
    _draw_candidates, static_argnums=3, compiler_options=UNOPTIMISED
)
_find_without_fast_math = jax.jit(_find_maxima, static_argnums=5)
_find_with_fast_math = jax.jit(_find_maxima, static_argnums=5, compiler_options=FAST_MATH_OPTIONS)
