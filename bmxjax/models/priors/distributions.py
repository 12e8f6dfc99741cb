"""What bmxjax needs of NumPyro's distributions beyond what they provide."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ComposeTransform, Transform, biject_to

from bmxjax._compiler.precision import use_full_precision
from bmxjax.kernels.average import average_log_density

# These only reshape or mask the density of their `base_dist`.
WRAPPERS = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution
# Their stated support does not apply: a censored value is a bound, and a factor has no value.
_UNCHECKED = (
    dist.Unit,
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_LOCATION_SCALE = (
    dist.Normal,
    dist.LogNormal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
)
# Probabilities may leave the simplex by this much, as those that were typed or are float32 do.
SIMPLEX_TOLERANCE = 1e-5


def is_builtin(node: Any) -> bool:
    """Return whether the class of a distribution, transform or constraint is NumPyro's own."""
    return type(node).__module__.startswith("numpyro.")


def is_component(kind: type, attribute: str) -> bool:
    """Return whether a distribution in that attribute is an argument, and no internal helper."""
    is_helper = attribute.startswith("_") and bool(getattr(kind, "arg_constraints", None))
    return not (is_helper and kind.__module__.startswith("numpyro."))


def iterate_components(distribution: dist.Distribution) -> Iterator[dist.Distribution]:
    """Yield the distributions that `distribution` was built from."""
    for name, value in vars(distribution).items():
        if is_component(type(distribution), name):
            values = value.values() if isinstance(value, dict) else value
            values = values if isinstance(value, dict | list | tuple) else [value]
            yield from (value for value in values if isinstance(value, dist.Distribution))


def bijection(distribution: dist.Distribution) -> Transform:
    """Return the map from unconstrained space onto the support."""
    base, transforms = _untransformed(distribution)
    return (
        ComposeTransform([biject_to(base.support), *transforms])
        if transforms
        else biject_to(base.support)
    )


def free_shape(distribution: dist.Distribution) -> tuple[int, ...]:
    """Return the shape of a parameter in unconstrained space."""
    return tuple(bijection(distribution).inverse_shape(distribution.shape()))


def is_supported(distribution: dist.Distribution, value: Array) -> Bool[Array, ""]:
    """Return whether every element of `value` that is not masked lies in the support."""
    base, mask = _strip_wrappers(distribution)
    return jnp.all(_check_support(base, value) | ~mask)


def supported_log_density(distribution: dist.Distribution, value: Array) -> Float[Array, ""]:
    """Return the total log density of `value`: -inf, with a zero gradient, outside the support."""
    return compute_log_densities(distribution, value).sum()


def compute_log_densities(distribution: dist.Distribution, value: Array) -> Array:
    """Return the terms of `log_prob`, without the sums of `to_event`; -inf outside the support."""
    base, mask = _strip_wrappers(distribution)
    value = jnp.asarray(value)
    shape = jnp.broadcast_shapes(distribution.shape(), value.shape)
    value, inside = jnp.broadcast_to(value, shape), _check_support(base, value)
    if (feasible := _find_feasible_value(base, value)) is not None:
        value = jnp.where(_append_axes(inside & mask, base.event_dim), value, feasible)
    terms = compute_log_prob(base, value.astype(int) if _needs_integers(base) else value)
    terms = jnp.where(inside, terms, -jnp.inf)
    return terms if mask is np.True_ else jnp.where(mask, terms, 0.0)


def compute_log_prob(distribution: dist.Distribution, value: Array) -> Array:
    """Return terms that sum to `log_prob`, for a value in the support."""
    if type(mixture := unwrapped(distribution)) is not dist.MixtureGeneral:
        with use_full_precision():
            return distribution.log_prob(value)
    # NumPyro's gradient is NaN where the value is outside the support of one component.
    terms = [
        compute_log_densities(component_distribution, value)
        for component_distribution in mixture.component_distributions
    ]
    rank = value.ndim - mixture.event_dim
    terms = [term.sum(tuple(range(rank, term.ndim))) for term in terms]
    weights = jnp.moveaxis(jnp.asarray(mixture.mixing_distribution.probs), -1, 0)
    return average_log_density(terms, list(weights))


def has_valid_arguments(distribution: dist.Distribution) -> Bool[Array, ""]:
    """Return whether all arguments are in range, unless masked. NumPyro cannot check under jit."""
    return jnp.all(_check_arguments(distribution))


def find_declaration_error(distribution: dist.Distribution) -> str | None:
    """Return what keeps a distribution with concrete arguments from integrating to 1, if any."""
    try:
        distribution.validate_args(strict=False)
    except ValueError as error:
        return f"is not valid: {error} Give it finite arguments in their ranges."
    if isinstance(distribution, dist.MixtureGeneral):
        low, high = _get_bounds(distribution.support)
        for member in distribution.component_distributions:
            member_low, member_high = _get_bounds(member.support)
            if np.any(member_low < low) or np.any(member_high > high):
                return (
                    "is a mixture with a component that extends past its support, which by default "
                    "is the first component's. Give it a support= that covers every component, "
                    "such as dist.constraints.interval(low, high)."
                )
    return next(filter(None, map(find_declaration_error, iterate_components(distribution))), None)


def _get_bounds(support: constraints.Constraint) -> tuple[Any, Any]:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def _check_arguments(distribution: dist.Distribution) -> Bool[Array, "*#batch"]:
    base, mask = _strip_wrappers(distribution)
    checks = [
        _check_constraint(constraint, jnp.asarray(vars(base)[name]))
        for name, constraint in base.arg_constraints.items()
        if vars(base).get(name) is not None and not constraints.is_dependent(constraint)
    ]
    checks += map(_check_arguments, iterate_components(base))
    valid, rank = jnp.asarray(True), len(base.batch_shape)
    for check in checks:
        # A component can have more axes than the batch, such as one over a mixture's members.
        has_batch_axes = check.shape[:rank] == base.batch_shape and mask is not np.True_
        valid &= check.all(tuple(range(rank, check.ndim))) if has_batch_axes else check.all()
    return valid | ~mask


def _check_constraint(constraint: constraints.Constraint, value: Array) -> Array:
    if constraint is constraints.simplex:
        return (value >= 0).all(-1) & (jnp.abs(value.sum(-1) - 1) <= SIMPLEX_TOLERANCE)
    if constraint is constraints.real_vector:  # A logit of -inf excludes its category.
        return ~jnp.isnan(value).any(-1)
    if constraint in (constraints.positive_definite, constraints.corr_matrix):
        # An indefinite matrix shows as a NaN Cholesky factor, with no need for its eigenvalues.
        scale = jnp.abs(value).max((-2, -1), keepdims=True)
        return (jnp.abs(value - value.mT) <= SIMPLEX_TOLERANCE * scale).all((-2, -1))
    return jnp.asarray(constraint(value))


def _strip_wrappers(distribution: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """Return the distribution inside all `WRAPPERS`, and the mask of its batch elements."""
    if type(distribution) not in WRAPPERS:
        return distribution, np.True_
    base, mask = _strip_wrappers(distribution.base_dist)
    if isinstance(distribution, dist.MaskedDistribution):
        outer_mask = jnp.asarray(distribution._mask)
        mask = _append_axes(outer_mask, distribution.event_dim - base.event_dim) & mask
    return base, mask


def _append_axes(array: Array, count: int) -> Array:
    return array.reshape(*array.shape, *[1] * count) if count else array


def _check_support(distribution: dist.Distribution, value: Array) -> Bool[Array, "*#batch"]:
    if distribution.support is None or isinstance(distribution, _UNCHECKED):
        return jnp.asarray(True)
    event_dim, (base, transforms) = distribution.event_dim, _untransformed(distribution)

    def check(support: constraints.Constraint, value: Array, batch_rank: int) -> Array:
        inside = jnp.asarray(support(value))
        return inside.all(tuple(range(batch_rank, inside.ndim)))

    batch_rank = max(jnp.ndim(value) - event_dim, len(distribution.batch_shape))
    inside = check(distribution.support, value, batch_rank)
    if transforms:
        inside &= check(base.support, ComposeTransform(transforms).inv(value), batch_rank)
    return inside


def _find_feasible_value(distribution: dist.Distribution, like: Array) -> Array | None:
    """Return a value in the support, at which the density has finite derivatives."""
    base, transforms = _untransformed(distribution)
    if base.support is None or isinstance(distribution, _UNCHECKED):
        return None
    with suppress(NotImplementedError):
        if transforms:
            origin = jnp.zeros(free_shape(distribution), jnp.result_type(like, 1.0))
            return jax.lax.stop_gradient(bijection(distribution)(origin))
        return jax.lax.stop_gradient(base.support.feasible_like(like))
    return None


def _needs_integers(distribution: dist.Distribution) -> bool:
    """A category is an index. A count stays a float, since it may not fit in 32 bits."""
    if distribution.support is None or not distribution.support.is_discrete:
        return False
    is_categorical = isinstance(distribution, dist.CategoricalProbs | dist.CategoricalLogits)
    is_custom = not is_builtin(distribution)
    return (
        is_categorical or is_custom or any(map(_needs_integers, iterate_components(distribution)))
    )


def is_normal(distribution: dist.Distribution) -> bool:
    return type(unwrapped(distribution)) in (dist.Normal, dist.MultivariateNormal)


def has_location_scale(distribution: dist.Distribution) -> bool:
    """Return whether the unconstrained value is `loc` plus `scale` times a standard variate."""
    return type(unwrapped(distribution)) in _LOCATION_SCALE


def get_location_scale(distribution: dist.Distribution) -> tuple[Array, Array]:
    """Return them for each element. A multivariate normal's scale is its Cholesky factor."""
    base, shape = unwrapped(distribution), distribution.shape()
    scale = (base.scale_tril, (*shape, shape[-1])) if base.event_shape else (base.scale, shape)
    return jnp.broadcast_to(base.loc, shape), jnp.broadcast_to(*scale)


def normal_form(distribution: dist.Distribution) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat mean and a covariance factor of a normal distribution."""
    base, shape = unwrapped(distribution), distribution.shape()
    if isinstance(base, dist.Normal):
        factor = np.diag(np.broadcast_to(base.scale, shape).ravel())
    else:
        size = shape[-1]
        blocks = np.broadcast_to(base.scale_tril, (*shape, size)).reshape(-1, size, size)
        factor = np.einsum("ab,aij->aibj", np.eye(len(blocks)), blocks)
    mean = np.broadcast_to(base.loc, shape).ravel()
    return mean, factor.reshape(mean.size, mean.size)


def unwrapped(distribution: dist.Distribution) -> dist.Distribution:
    while type(distribution) in (dist.ExpandedDistribution, dist.Independent):
        distribution = distribution.base_dist
    return distribution


def _untransformed(distribution: dist.Distribution) -> tuple[dist.Distribution, list[Transform]]:
    """Return a distribution whose stated support is true, and the transforms that follow it.

    A TransformedDistribution states its last transform's whole range: a shifted exponential
    claims the real line.
    """
    inner = unwrapped(distribution)
    if getattr(type(inner), "support", None) is not dist.TransformedDistribution.support:
        return distribution, []
    base, transforms = _untransformed(inner.base_dist)
    return base, [*transforms, *inner.transforms]
