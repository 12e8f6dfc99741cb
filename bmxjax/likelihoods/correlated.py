"""The likelihood of observations that are correlated, through the data or a model's kernel."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.kernels.correlated import conditional_log_densities, joint_log_density, log_normaliser
from bmxjax.kernels.gaussian import is_degenerate
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.densities import DensityMixture
from bmxjax.likelihoods.normal import MeanMixture, NormalLikelihood, are_fixed
from bmxjax.models.data.dataset import Data, Row
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.data.matrices import require_few_enough
from bmxjax.models.priors.prior import Params

Matrix = Float[Array, "size size"]

_MAX_ROUNDING = 1e-7


def is_correlated(likelihood: Likelihood, data: Data) -> bool:
    return data.covariance is not None or bool(likelihood.kernels)


def require_joint(likelihood: Likelihood, data: Data) -> None:
    """Raise if the observations are correlated, and the likelihood has no meaning for that."""
    if data.shards is not None and (likelihood.kernels or likelihood.host_functions):
        needs = "a covariance" if likelihood.kernels else "Model.from_numpy"
        raise ValueError(
            f"A model with {needs} needs all the rows at once, so the data cannot be sharded. "
            "Leave out Data.shard; fit(..., mesh=mesh) shares the chains among devices instead."
        )
    if not is_correlated(likelihood, data):
        return
    require_few_enough(data.y.size)
    if isinstance(likelihood, DensityMixture):
        raise ValueError(
            "A Mixture of densities draws each observation from its own model, so the data cannot "
            "have a covariance. Give Data a sigma, or use of='means' if every model is normal."
        )
    if not isinstance(likelihood, NormalLikelihood):
        raise ValueError(
            f"Model {likelihood.names[0]!r} has a distribution of its own, which cannot use "
            "the data's covariance. Declare it as Model(mean, variance), or give Data a sigma."
        )


class Joint(eqx.Module):
    """The multivariate normal log likelihood of all the data, as a function of the parameters.

    A `whitener` makes the residuals independent, whatever the parameters. For a fixed covariance
    it is the inverse Cholesky factor. If they only add a multiple of the identity, it holds the
    eigenvectors, and each variance is one of the `eigenvalues` plus that jitter.
    """

    likelihood: NormalLikelihood
    data: Data
    whitener: Matrix | None = None
    eigenvalues: Float[Array, " size"] | None = None

    @classmethod
    def of(cls, likelihood: Likelihood, data: Data) -> Joint:
        assert isinstance(likelihood, NormalLikelihood)  # `require_joint` has seen to that.
        return cls(likelihood, data)

    def __call__(self, params: Params) -> Float[Array, ""]:
        residuals, variances = self.marginals(params)
        if self.whitener is None:
            total = joint_log_density(residuals, self.covariance(params))
        else:
            standard = jnp.dot(self.whitener, residuals, precision="highest")
            if self.eigenvalues is None:
                total = log_normaliser(self.whitener) + 2 * jnp.log(jnp.diag(self.whitener)).sum()
                total -= 0.5 * jnp.sum(standard**2)
            else:
                spectrum = self.eigenvalues + sum(p(params, None) for p in self._list_jitters())
                spectrum = jnp.where(jnp.isnan(variances[0]), jnp.nan, spectrum)
                total = -0.5 * jnp.sum(standard**2 / spectrum + jnp.log(2 * jnp.pi * spectrum))
        return jnp.where(is_degenerate(variances).any(), -jnp.inf, total)

    def _list_jitters(self) -> list[TracedFunction]:
        """Return the programs that add one variance to all of y, if nothing else varies."""
        likelihood = self.likelihood
        sources = [likelihood.noise]
        if len(likelihood.components) == 1 and not likelihood.weighting:
            sources.append(likelihood.components[0].variance)
        jitters = [p for p in sources if p.inputs(Source.PARAMETERS) and not _varies_along_y(p)]
        is_exact = isinstance(likelihood, MeanMixture) and likelihood.exact
        others = [p for p in likelihood.variances if not any(p is jitter for jitter in jitters)]
        others += [*likelihood.kernels, *([] if is_exact else likelihood.weighting)]
        return jitters if are_fixed(others) else []

    def factorize(self, params: Params) -> tuple[Matrix | None, Float[Array, " size"] | None]:
        """Return the `whitener` and the `eigenvalues`, if they exist. Any `params` serve."""
        if self.likelihood.has_fixed_variances:
            factor = jnp.linalg.cholesky(self.covariance(params))
            identity = jnp.eye(len(factor), dtype=factor.dtype)
            return solve_triangular(factor, identity, lower=True), None
        if not (jitters := self._list_jitters()):
            return None, None
        # Subtracting the jitter afterwards would lose the eigenvalues that are far below it.
        zero = TracedFunction.trace(lambda *_: jnp.zeros(()), None, None)
        rest = jax.tree.map(
            lambda node: zero if any(node is jitter for jitter in jitters) else node,
            self,
            is_leaf=lambda node: isinstance(node, TracedFunction),
        )
        values, vectors = jnp.linalg.eigh(rest.covariance(params))
        # Each eigenvalue is only as precise as the largest.
        is_precise = values[-1] * jnp.finfo(values.dtype).eps < _MAX_ROUNDING * values[0]
        is_precise &= ~is_degenerate(rest.marginals(params)[1]).any()
        return vectors.T, jnp.where(is_precise, values, jnp.nan)

    def conditionals(self, params: Params) -> Float[Array, " n"]:
        """Return the log density of each observation given all the others."""
        residuals, variances = self.marginals(params)
        precision = jnp.linalg.inv(self.covariance(params))
        values = conditional_log_densities(residuals.reshape(len(self.data), -1), precision)
        return jnp.where(is_degenerate(variances).reshape(len(values), -1).any(1), -jnp.inf, values)

    def marginals(self, params: Params) -> tuple[Float[Array, " size"], Float[Array, " size"]]:
        """Return the residual and the total variance of each value of y."""

        def of_row(row: Row) -> tuple[Array, Array]:
            local = self.likelihood.local(params, row.number)
            residual, variance = self.likelihood.residual(local, self.data.complete(row))
            return jnp.where(is_degenerate(variance), 0.0, residual), variance

        residuals, variances = jax.vmap(of_row)(self.likelihood.rows(self.data))
        return residuals.ravel(), variances.ravel()

    def covariance(self, params: Params) -> Matrix:
        """Return the covariance of y, in which a value with no density stands alone."""
        likelihood, variances = self.likelihood, self.marginals(params)[1]
        matrix = 0.0 if self.data.covariance is None else self.data.covariance
        if likelihood.kernels:
            rows = likelihood.rows(self.data)
            weights = jax.vmap(
                lambda row: likelihood.weigh(likelihood.local(params, row.number), row.x)[0]
            )(rows)
            for index, weight in enumerate(weights):
                matrix = matrix + self._discrepancy(index, weight, params)
        alone = is_degenerate(variances)
        matrix = jnp.where(alone[:, None] | alone[None, :], 0.0, matrix).astype(variances.dtype)
        diagonal = jnp.where(alone, 1.0, variances)[None, :]
        return jnp.where(jnp.eye(len(variances), dtype=bool), diagonal, matrix)

    def _discrepancy(self, index: int, weights: Array, params: Params) -> Matrix | float:
        """Return one component's kernel matrix. The elements of an observation are independent."""
        kernel, n = self.likelihood.components[index].kernel, len(self.data)
        if kernel is None:
            return 0.0
        elements = self.data.y.size // n
        weights = jnp.broadcast_to(weights.reshape(n, -1), (n, elements))

        def of_pair(first: tuple[Inputs, Array], second: tuple[Inputs, Array]) -> Array:
            product, pair = first[1] * second[1], (first[0], second[0])
            value = self.likelihood.call(kernel, params, pair, product != 0)
            return jnp.diag(product * jnp.where(product == 0, 0.0, value.reshape(-1)))

        rows = self.data.x, weights
        blocks = jax.vmap(lambda first: jax.vmap(partial(of_pair, first))(rows))(rows)
        return blocks.transpose(0, 2, 1, 3).reshape(n * elements, n * elements)


def _varies_along_y(program: TracedFunction) -> bool:
    return bool(program.inputs(Source.ROW)) or program.shape != ()
