"""The mode of a posterior and the Laplace evidence, as differentiable functions of their inputs."""

import math
import warnings
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from bmxjax._compiler.platform import use_platform_of
from bmxjax._runtime.compilation_cache import evict_compiled_code
from bmxjax.inference.engine.evaluation import is_same_sum
from bmxjax.inference.engine.prior_draws import draw_trial_parameters
from bmxjax.inference.engine.problem import should_use_fast_math
from bmxjax.inference.optimization.implicit import attach_derivatives, differentiate_implicitly
from bmxjax.inference.optimization.maxima import Declaration, SearchOptions, find_maxima
from bmxjax.inference.optimization.polishing import MAX_DENSE, Maximum, Vector, compute_precision
from bmxjax.inference.optimization.starts import require_supported
from bmxjax.inference.options import seed_entropy
from bmxjax.inference.unconstrained import plain, traced
from bmxjax.inference.validation import ZeroEvidenceError, check, describe
from bmxjax.kernels.average import average_log_density
from bmxjax.models.combination import Combination
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import is_traced, require_count, require_number
from bmxjax.models.priors.prior import Params
from bmxjax.results.diagnostics import ConvergenceWarning

_FEW_PARAMETERS, _MANY_STARTS, _FEW_STARTS = 16, 32, 8
_LBFGS_STEPS, _OTHER_STEPS = 100, 2000
_TOLERANCE = 0.05
_NO_MAXIMUM = (
    "The density may rise without bound, as it does in a funnel or where a prior is infinite at "
    "its edge, or its peak may be a kink. Use fit, which needs no peak, or pass init=."
)


class Optimum(NamedTuple):
    """The highest point found, and whether it is within the tolerance of a maximum."""

    params: Params
    log_density: Float[Array, ""]
    converged: Bool[Array, ""]


def optimize(
    combination: Combination,
    data: Data,
    *,
    init: Mapping[str, ArrayLike] | None = None,
    starts: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    polish: bool = True,
    tolerance: float = _TOLERANCE,
    seed: int | PRNGKeyArray = 0,
) -> Optimum:
    """Return the mode of `combination.log_density`, which has no Jacobian.

    It works under `jit` and `vmap`, and its derivatives in the data and in any array of the
    combination are implicit. Called eagerly, it warns if it has not converged.

    Args:
        combination: The models and their priors.
        data: The observations.
        init: Values of some or all parameters, as the first start.
        starts: The number of start points, for each model of an Average. By default 32, or 8
            with over 16 parameters or another optimiser.
        optimizer: The Optax optimiser that runs from each start, in unconstrained space. By
            default L-BFGS, or Adam for minibatches.
        steps: The most steps of each run: 100 by default for L-BFGS, and otherwise 2,000.
        batch_size: How many random rows each step sees.
        polish: Whether to finish the best runs on all the rows, by L-BFGS in the units of the
            Hessian.
        tolerance: The distance from a maximum that counts as converged, in posterior sds.
        seed: An integer or a JAX key, for the starts and the minibatches.
    """
    declaration = _declare(combination, data, "optimize")
    require_number("tolerance", tolerance, 0)
    options = _choose_options(declaration, False, starts, steps, optimizer, batch_size)._replace(
        polish=bool(polish)
    )
    maxima = _search(declaration, _accept_init(declaration, init), seed, options)
    best = _build_optimum(declaration, maxima, tolerance)
    if not is_traced(best.converged) and not best.converged:
        advice = _NO_MAXIMUM if polish else "Raise steps=, or leave polish=True."
        warnings.warn(f"optimize did not reach a maximum. {advice}", ConvergenceWarning, 2)
    return best._replace(params={name: best.params[name] for name in declaration.prior.names})


def laplace_evidence(
    combination: Combination,
    data: Data,
    *,
    init: Mapping[str, ArrayLike] | None = None,
    starts: int | None = None,
    seed: int | PRNGKeyArray = 0,
) -> Float[Array, ""]:
    """Return Laplace's approximation to the log evidence, or NaN if there is no smooth maximum.

    It is taken in unconstrained space, and summed over the modes found and an Average's models.
    Like `optimize`, whose options it shares, it can be traced and differentiated. Nothing checks
    the approximation; `fit(method="laplace")` does.
    """
    whole = _declare(combination, data, "laplace_evidence")
    given, terms = _accept_init(whole, init), []
    for likelihood in whole.likelihoods:
        # A parameter that the likelihood does not read integrates to exactly 1.
        declaration = Declaration(
            whole.prior.subset(likelihood.parameters), [likelihood], np.ones(1), data
        )
        if declaration.prior.size > MAX_DENSE:
            raise ValueError(
                f"There are {declaration.prior.size} parameters in {describe(likelihood)}, and "
                f"laplace_evidence takes at most {MAX_DENSE}. Use fit(method='laplace')."
            )
        subset = {name: value for name, value in given.items() if name in declaration.prior.names}
        try:
            maxima = _search(declaration, subset, seed, _choose_options(declaration, True, starts))
            terms.append(_sum_masses(declaration, maxima))
        except ZeroEvidenceError:
            terms.append(jnp.asarray(-jnp.inf))
        if not is_traced(terms[-1]) and np.isnan(terms[-1]):
            message = f"No peak of {describe(likelihood)} was reached. {_NO_MAXIMUM}"
            warnings.warn(message, ConvergenceWarning, 2)
    return _average(terms, whole.probabilities) if terms[1:] else terms[0]


def _declare(combination: Combination, data: Data, caller: str) -> Declaration:
    if not is_traced(jnp.zeros(())):
        evict_compiled_code()
    combination, likelihoods, data = traced(combination, data, caller)
    for likelihood in likelihoods:
        if reason := likelihood.without_gradient:
            raise ValueError(f"{reason}, so {caller} has no gradient to follow. Use fit.")
    return Declaration(combination.prior, likelihoods, combination.probabilities, data)


def _accept_init(declaration: Declaration, init: Mapping[str, ArrayLike] | None) -> Params:
    return declaration.prior.accept({} if init is None else init, "init", complete=False)


def _choose_options(
    declaration: Declaration,
    jacobian: bool,
    starts: int | None,
    steps: int | None = None,
    optimizer: Any = None,
    batch_size: int | None = None,
) -> SearchOptions:
    for label, count in [("starts", starts), ("steps", steps), ("batch_size", batch_size)]:
        if count is not None:
            require_count(label, count, 1)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be from Optax, as optax.adam(0.01) is; got {optimizer!r}.")
    if batch_size is not None and not declaration.is_divisible:
        raise ValueError("Correlated or sharded rows cannot be sampled; leave out batch_size.")
    is_default = optimizer is None and batch_size is None
    steps = steps or (_LBFGS_STEPS if is_default else _OTHER_STEPS)
    if optimizer is None and batch_size is not None:
        optimizer = _adam(steps)
    is_simple = is_default and declaration.prior.size <= _FEW_PARAMETERS
    starts = starts or (_MANY_STARTS if is_simple else _FEW_STARTS)
    return SearchOptions(jacobian, int(starts), int(steps), optimizer, batch_size)


@cache
def _adam(steps: int) -> optax.GradientTransformation:
    """Cached, since each optimiser compiles anew."""
    return optax.adam(optax.cosine_decay_schedule(0.1, steps))


def _search(
    declaration: Declaration, init: Params, seed: int | PRNGKeyArray, options: SearchOptions
) -> Maximum:
    """Return the maxima. Unless it is traced, raise whatever is wrong with the declaration."""
    key, prior = _convert_seed(seed), declaration.prior
    is_eager = not _is_traced(declaration, init, key)
    if is_eager:
        prior.require_valid()
    if is_eager and init:
        require_supported(prior, init)
    use_fast_math = is_eager and any(
        should_use_fast_math(likelihood, declaration.data) for likelihood in declaration.likelihoods
    )
    while True:
        with use_platform_of(declaration.data.y):
            maxima = find_maxima(
                declaration, init, key, options._replace(use_fast_math=use_fast_math), is_eager
            )
        if not is_eager:
            return maxima
        params, value, found = jax.device_get(_evaluate(declaration, maxima, options.jacobian))
        if not use_fast_math or is_same_sum(float(found), value, len(declaration.data)):
            _raise_faults(declaration, params, bool(np.isfinite(value)))
            return maxima
        use_fast_math = False


def _raise_faults(declaration: Declaration, params: Params, is_finite: bool) -> None:
    trials, errors = [params] if is_finite else draw_trial_parameters(declaration.prior), []
    for likelihood in declaration.likelihoods:
        try:
            validation_report = check(likelihood, declaration.data, trials)
        except ZeroEvidenceError as reason:
            errors.append(reason)
            continue
        if not (is_finite or np.isfinite(validation_report.log_likelihoods).any()):
            raise validation_report.explain_failure()
    if not is_finite:
        raise errors[0] if errors else validation_report.explain_failure()


def _convert_seed(seed: int | PRNGKeyArray) -> PRNGKeyArray:
    if is_traced(seed):
        is_number = jnp.issubdtype(jnp.result_type(seed), jnp.integer) and jnp.ndim(seed) == 0
        return jax.random.key(seed) if is_number else jnp.asarray(seed)
    return np.array(seed_entropy(seed)[-2:], np.uint32)  # type: ignore[return-value]


def _is_traced(*trees: Any) -> bool:
    """Under `jit` even a new constant is traced, whatever the arguments are."""
    return any(map(is_traced, jax.tree.leaves((trees, jnp.zeros(())))))


@partial(jax.jit, static_argnums=2)
def _evaluate(
    declaration: Declaration, maxima: Maximum, jacobian: bool
) -> tuple[Params, Array, Array]:
    """Return the best parameters, their plain log density, and the one that the search found."""
    density, position = plain(*declaration), maxima.position[0]
    return density.constrain(position), density.objective(position, jacobian), maxima.value[0]


@jax.jit
def _build_optimum(declaration: Declaration, maxima: Maximum, tolerance: float) -> Optimum:
    def found(declaration: Declaration, position: Vector, value: Array) -> tuple[Params, Array]:
        return declaration.prior.constrain(position)[0], value

    def smooth(declaration: Declaration, position: Vector, _: Array) -> tuple[Params, Array]:
        objective = partial(plain(*declaration).objective, jacobian=False)
        position = attach_derivatives(objective, position)
        return found(declaration, position, objective(position))

    params, value = differentiate_implicitly(
        found, smooth, declaration, maxima.position[0], maxima.value[0]
    )
    return Optimum(params, value, maxima.distance[0] < tolerance)


@jax.jit
def _sum_masses(declaration: Declaration, maxima: Maximum) -> Float[Array, ""]:
    """Return the log of the sum of the maxima' normal approximations."""

    def add_masses(log_masses: Float[Array, " maxima"]) -> Float[Array, ""]:
        return average_log_density(log_masses, jnp.ones_like(log_masses))

    def smooth(declaration: Declaration, maxima: Maximum, reached: Array) -> Float[Array, ""]:
        objective = plain(*declaration).log_density

        def at(position: Vector) -> Array:
            position = attach_derivatives(objective, position)
            precision = compute_precision(objective, position) / (2 * math.pi)
            return objective(position) - jnp.log(jnp.diag(jnp.linalg.cholesky(precision))).sum()

        def compute_log_mass(maximum: tuple[Array, Vector]) -> Array:
            return jax.lax.cond(maximum[0], at, lambda _: jnp.full((), -jnp.inf, float), maximum[1])

        return add_masses(jax.lax.map(compute_log_mass, (reached, maxima.position)))

    def found(_: Declaration, maxima: Maximum, reached: Array) -> Float[Array, ""]:
        return add_masses(jnp.where(reached, maxima.value + maxima.log_volume, -jnp.inf))

    exists = maxima.value > -jnp.inf
    reached = exists & (maxima.distance < _TOLERANCE)
    total = differentiate_implicitly(found, smooth, declaration, maxima, reached)
    return jnp.where(exists[0] & ~reached[0], jnp.nan, total)


_average = jax.jit(average_log_density)
