"""The likelihoods of NumPyro models: row by row where that is the same, and otherwise whole."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.likelihoods.base import Active, Kind, Likelihood, Moments
from bmxjax.likelihoods.densities import DistributionLikelihood
from bmxjax.models.data.dataset import Row
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.priors.prior import Params


class _Imported(Likelihood):
    """`linked` parameters share a prior, so they are sampled together even if some are not read."""

    linked: frozenset[str] = eqx.field(static=True, default=frozenset(), kw_only=True)

    @property
    def parameters(self) -> set[str]:
        return super().parameters | self.linked

    @property
    def without_gradient(self) -> str | None:
        if self.linked:
            return dataclasses.replace(self, linked=frozenset()).without_gradient
        return super().without_gradient


class RowLikelihood(_Imported, DistributionLikelihood):
    """The distribution that a model gives to a data set of one row."""

    @property
    def shape(self) -> tuple[int, ...]:
        return super().shape[1:]


class WholeLikelihood(_Imported):
    """A model that runs on all the data at once, which its `program` holds.

    The program gives the log likelihood, each row's part of it if the rows are independent
    given the parameters, and whether its sites' arguments are valid. `row` predicts, if a row's
    distribution needs no other row.
    """

    name: str = eqx.field(static=True)
    program: TracedFunction
    row: RowLikelihood | None
    y_shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def programs(self) -> list[TracedFunction]:
        return [self.program, *(self.row.programs if self.row else [])]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.y_shape[1:]

    def log_density(self, params: Params, row: Row, active: Active = True) -> Float[Array, ""]:
        """Return an equal share of the total. It reads no row, so a sum computes it once."""
        return self.program(params, None)[0] / self.y_shape[0]

    def pointwise(self, params: Params) -> Float[Array, " n"]:
        if (terms := self.program(params, None)[1]) is None:
            raise TypeError(
                f"Model {self.name!r} does not give each row of y a density of its own, so it has "
                "no pointwise or leave-one-out likelihood. Compare it by its evidence."
            )
        return jnp.asarray(terms)

    def parts(self, kind: Kind) -> list[Likelihood]:
        if self.row is None:
            raise TypeError(
                f"Model {self.name!r} cannot predict, since it does not give one row alone the "
                "distribution that the row has among the others. Observe y at one site, size its "
                "plate by the length of x, and compute statistics of x, such as a mean or a "
                "number of groups, outside the model. A latent for each row has no value at new "
                "rows. Or pass the draws to numpyro.infer.Predictive."
            )
        return [self.row]

    def moments(self, params: Params, x: Inputs, sigma: Array | None, kind: Kind) -> Moments:
        return self.parts(kind)[0].moments(params, x, sigma, kind)
