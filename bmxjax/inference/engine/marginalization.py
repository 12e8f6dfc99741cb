"""Solve for the parameters that enter linearly, so that only the others are searched and sampled.

Given the others, the log density is quadratic in them. Those with normal priors are integrated out
exactly. The rest are projected (Golub and Pereyra 1973): each is replaced by its standardized
offset from the least-squares solution, a change of variables that straightens a bent ridge.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import islice
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.nn import log_sigmoid, softplus
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float
from numpyro import distributions as dist

from bmxjax._runtime.chunking import row_count
from bmxjax._runtime.summation import Sum
from bmxjax.kernels.regression import factorize_regression
from bmxjax.likelihoods.normal import NormalLikelihood
from bmxjax.models.data.dataset import Data, Row
from bmxjax.models.priors.distributions import get_location_scale, supported_log_density
from bmxjax.models.priors.packed import Packed
from bmxjax.models.priors.prior import Params, Prior

Vector = Float[Array, " count"]

# With few parameters and many rows, one fused pass is several times quicker than a Jacobian.
_MAX_FUSED, _MIN_FUSED_ROWS = 10, 512


class Surrogate(NamedTuple):
    """For each projected element: a wide normal that stands for its prior, and its bounds."""

    center: Float[Any, " projected"]
    sd: Float[Any, " projected"]
    low: Float[Any, " projected"]
    high: Float[Any, " projected"]


class LinearParameters(eqx.Module):
    """The aliases of the parameters that are integrated out, and of those that are projected.

    With `regression`, they are solved for by a design matrix. For many coefficients that each
    reach every row, that is many times quicker than differentiating the log likelihood twice.
    """

    integrated: tuple[str, ...] = eqx.field(static=True)
    projected: tuple[str, ...] = eqx.field(static=True)
    surrogate: Surrogate
    regression: tuple[NormalLikelihood, Data] | None


class Collapsed(eqx.Module):
    """The log likelihood that goes with `reduce_prior()`."""

    log_likelihood: Callable[[Params], Array]
    prior: Prior
    linear: LinearParameters

    @property
    def integrated_size(self) -> int:
        return sum(math.prod(self.prior.shapes[name]) for name in self.linear.integrated)

    def reduce_prior(self) -> Prior:
        """Return the prior of the other parameters, and a logistic one for each offset."""
        prior = self.prior.subset(set(self.prior.names) - set(self.linear.integrated))
        packed = (
            Packed.of(dist.Logistic().expand(old.shape), floats=True)
            if name in self.linear.projected
            else old
            for name, old in zip(prior.names, prior.packed)
        )
        return replace(prior, packed=tuple(packed))

    def __call__(self, params: Params) -> Float[Array, ""]:
        values, log_factor, _ = self.solve(params, jnp.zeros(self.integrated_size))
        for name in self.linear.projected:
            log_factor += supported_log_density(self.prior.conditional(name, {}), values[name])
            log_factor -= (log_sigmoid(params[name]) + log_sigmoid(-params[name])).sum()
        return self.log_likelihood(values) + log_factor

    def solve(self, params: Params, noise: Vector) -> tuple[Params, Array, Array]:
        """Return every parameter, with the integrated ones `noise` away from their mean.

        The second result is the log of their prior times their volume, and of the Jacobian. The
        third is the relative error that rounding may have left in that volume.
        """
        count, surrogate = len(noise), self.linear.surrogate

        def assign(standard: Vector) -> Params:
            projected = surrogate.center + surrogate.sd * standard[count:]
            return self._assign(params, standard[:count], projected)

        # A model may treat a coefficient of exactly 0 as a special case.
        origin = 1e-6 * jnp.sqrt(jnp.arange(count + jnp.size(surrogate.sd)) + math.pi)
        factor, target = self._factorize(assign, origin)
        projected, log_factor = jnp.zeros(0), jnp.zeros(())
        if self.linear.projected:
            offsets = jnp.concatenate([params[name].ravel() for name in self.linear.projected])
            start = surrogate._replace(center=surrogate.center + surrogate.sd * origin[count:])
            projected, log_factor = _project(factor[count:, count:], target[count:], offsets, start)
            steps = (projected - start.center) / start.sd
            target = target[:count] - (factor[count:, :count] * steps[:, None]).sum(axis=0)
        standard, factor = origin[:count], factor[:count, :count]
        if count:
            standard += solve_triangular(factor, target + noise, lower=True, trans="T")
            log_factor -= (standard**2).sum() / 2 + jnp.log(jnp.diag(factor)).sum()
        condition = jnp.max((factor**2).sum(axis=1) / jnp.diag(factor) ** 2, initial=1)
        rounding = condition * jnp.finfo(factor.dtype).eps
        return self._assign(params, standard, projected), log_factor, rounding

    def _factorize(
        self, assign: Callable[[Vector], Params], origin: Vector
    ) -> tuple[Array, Vector]:
        """Return the Cholesky factor L of the precision, and L^T times the step to the mean."""
        if self.linear.regression is not None:
            likelihood, data = self.linear.regression

            def observe(standard: Vector, row: Row) -> tuple[Array, Array]:
                return likelihood.residual(assign(standard), data.complete(row))

            factor = factorize_regression(observe, data.rows, data.row_layout, origin, False)[0]
            return factor[:-1, :-1].T, factor[:-1, -1]
        names = *self.linear.integrated, *self.linear.projected
        gradient, hessian = _expand(self.log_likelihood, assign, origin, names)
        factor = jnp.linalg.cholesky(jnp.eye(len(origin)) - hessian, symmetrize_input=False)
        return factor, solve_triangular(factor, gradient - origin, lower=True)

    def _assign(self, params: Params, standard: Vector, projected: Vector) -> Params:
        """Standardized coefficients stay well conditioned in the neck of a funnel."""
        values, shapes = dict(params), self.prior.shapes
        for name in self.linear.projected:
            part, projected = jnp.split(projected, [math.prod(shapes[name])])
            values[name] = part.reshape(shapes[name])
        for name in self.linear.integrated:
            part, standard = jnp.split(standard, [math.prod(shapes[name])])
            location, scale = get_location_scale(self.prior.conditional(name, values))
            part = part.reshape(shapes[name])
            is_matrix = scale.ndim > part.ndim
            offset = (scale * part[..., None, :]).sum(axis=-1) if is_matrix else scale * part
            values[name] = location + offset
        return values


def _expand(
    total: Callable[[Params], Array],
    assign: Callable[[Vector], Params],
    origin: Vector,
    names: tuple[str, ...],
) -> tuple[Vector, Float[Array, "count count"]]:
    """Return the gradient and the Hessian of `total(assign(.))`, where `assign` is affine."""
    is_long = (
        isinstance(total, Sum) and total.columns and row_count(total.columns) >= _MIN_FUSED_ROWS
    )
    if not is_long or sum(map(jnp.size, assign(origin).values())) > _MAX_FUSED:
        # Differentiating a reduction with many results would multiply their number.
        total = replace(total, reassociates=False) if isinstance(total, Sum) else total
        differentiate = jax.grad(lambda standard: total(assign(standard)))
        return jax.jacfwd(lambda standard: (differentiate(standard),) * 2, has_aux=True)(origin)[
            ::-1
        ]

    def flatten(params: Params) -> Vector:
        return ravel_pytree([params[name] for name in names])[0]

    jacobian = jax.jacfwd(lambda standard: flatten(assign(standard)))(origin)
    gradient, hessian = _sum_derivatives(names, total, assign(origin))
    product = partial(jnp.dot, precision="highest")
    return product(gradient, jacobian), product(jacobian.T, product(hessian, jacobian))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_derivatives(names: tuple[str, ...], total: Sum, params: Params) -> tuple[Array, Array]:
    """Return the gradient and the Hessian in the named parameters, from one fused pass."""
    gradient, rows = total.accumulate(partial(_differentiate_twice, names, params))
    return jnp.stack(gradient), _fill_symmetric(rows)


def _pull_back(names: tuple[str, ...], inputs: tuple[Sum, Params], cotangents: Any) -> Any:
    """Return the parameters' cotangents from another fused pass. The data stay fixed."""
    total, params = inputs

    def contract(params: Params, term: Callable[[Params], Array]) -> Array:
        gradient, rows = _differentiate_twice(names, params, term)
        weights = cotangents[1] + jnp.triu(cotangents[1], 1).T
        entries = [
            entry * weights[i, j] for i, row in enumerate(rows) for j, entry in enumerate(row)
        ]
        return reduce(jnp.add, [*map(jnp.multiply, gradient, cotangents[0]), *entries])

    return None, total.accumulate(partial(jax.grad(contract), params))


_sum_derivatives.defvjp(
    lambda names, *inputs: (_sum_derivatives(names, *inputs), inputs), _pull_back
)


def _differentiate_twice(
    names: tuple[str, ...], params: Params, term: Callable[[Params], Array]
) -> tuple[list[Array], list[list[Array]]]:
    """Take each scalar in turn, so that JAX leaves out the products with 0."""

    def compute(scalars: list[Array]) -> Array:
        rest = iter(scalars)
        parts = {k: jnp.stack([*islice(rest, params[k].size)]) for k in names}
        return term(params | {k: part.reshape(params[k].shape) for k, part in parts.items()})

    scalars = [scalar for name in names for scalar in params[name].ravel()]

    def compute_row(index: int, scalar: Array) -> list[Array]:
        return jax.grad(compute)([*scalars[:index], scalar, *scalars[index + 1 :]])[: index + 1]

    pairs = (jax.jvp(partial(compute_row, i), (s,), (s * 0 + 1,)) for i, s in enumerate(scalars))
    gradients, rows = zip(*pairs)
    return gradients[-1], list(rows)


def _fill_symmetric(rows: list[list[Array]]) -> Float[Array, "count count"]:
    indices = range(len(rows))
    return jnp.array([[rows[max(i, j)][min(i, j)] for j in indices] for i in indices])


def _project(
    factor: Float[Array, "count count"], target: Vector, offsets: Vector, surrogate: Surrogate
) -> tuple[Vector, Float[Array, ""]]:
    """Back-substitute, keeping each element within its bounds. Return it with the log Jacobian."""

    def substitute(target: Vector, element: tuple) -> tuple[Vector, tuple[Array, Array]]:
        index, row, offset, (center, sd, low, high) = element
        mean, width = center + sd * target[index] / row[index], sd / row[index]
        value, log_slope = _squash(mean, width, offset, low, high)
        return target - row * (value - center) / sd, (value, log_slope)

    elements = jnp.arange(len(target)), factor, offsets, surrogate
    values, log_slopes = jax.lax.scan(substitute, target, elements, reverse=True)[1]
    return values, log_slopes.sum()


def _squash(mean: Array, width: Array, offset: Array, low: Array, high: Array) -> tuple:
    """Map the line onto (low, high): as `mean + width * offset`, but exponential near a bound."""
    nearest = jnp.clip(mean, low, high)
    # A normal that is cut off t sds from its mean leaves a tail of length 1 / t.
    excess = (mean - nearest) / width
    free = nearest + width * (jnp.sign(excess) * jnp.log1p(abs(excess)) + offset)
    above, below = (free - low) / width, (high - free) / width
    value = jnp.clip(free, low, high) + width * (softplus(-abs(above)) - softplus(-abs(below)))
    log_slope = log_sigmoid(above) + log_sigmoid(below) + jnp.log(-jnp.expm1((low - high) / width))
    return value, jnp.log(width) + log_slope
