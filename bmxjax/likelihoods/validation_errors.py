"""What can be wrong with a likelihood at one row, and how to say so."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.kernels.correlated import correlated_fusion_weights
from bmxjax.likelihoods.base import Active, Likelihood
from bmxjax.likelihoods.densities import DensityMixture, DistributionLikelihood, leave_simplex
from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.likelihoods.normal import Fused, MeanMixture, NormalLikelihood
from bmxjax.models.data.dataset import Row
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.data.matrices import ROUNDING
from bmxjax.models.priors.distributions import SIMPLEX_TOLERANCE, has_valid_arguments, is_supported
from bmxjax.models.priors.prior import Params

# These are errors if they occur at any value of the parameters.
EVER = {
    "column": "{subject} reads {column}, which is NaN or infinite at row {row}. Drop or correct "
    "that row; in a Fusion, an infinite variance there excuses the model.",
    "negative": "{subject} has a negative variance at row {row}{at}. Check its column, square it, "
    "or give its parameter a positive prior such as dist.HalfNormal.",
    "arguments": "{subject} gives a distribution with a NaN or out-of-range argument at row "
    "{row}{at}. Constrain the argument, with jnp.exp or a prior of the right support.",
    "negative weight": "The weight of model {column} is negative at row {row}{at}, but a Mixture "
    "of densities needs probabilities. Use jax.nn.softmax, or of='means'.",
    "sum": "The weights do not sum to 1 at row {row}{at}, but a Mixture of densities needs "
    "probabilities. Divide them by their sum, or use of='means'.",
    "correlation": "model_correlation is not a correlation matrix at row {row}{at}. It must be "
    "symmetric and positive definite, with 1 on its diagonal.",
}
# These are errors if they occur at every value.
ALWAYS = {
    "index": "{subject} indexes past the end of an array at row {row}. Indices count from 0; check "
    "the shapes of x and of the priors.",
    "tie": "Models {exact} each have variance 0 at row {row}, and at most one can be exact at a "
    "point. Give the others a positive variance= there.",
    "certain": "The total variance is 0 at row {row}: sigma is 0 and {exact} has variance 0. Give "
    "Data a positive sigma, the model a variance, or the combination a noise_variance.",
}
# These explain why no start has a finite density.
UNDEFINED = {
    "site": "{subject} gives a distribution a NaN or out-of-range argument",
    "weight": "A weight is NaN or infinite at row {row}",
    "variance": "{subject} has a NaN variance at row {row}",
    "mean": "{subject} has a NaN or infinite mean at row {row}",
    "support": "{subject} cannot produce the y of row {row}, which is outside its support",
}


class Fault(NamedTuple):
    """A kind of trouble, with the model and the column that have it."""

    kind: str
    subject: str = ""
    column: str = ""


Flags = Iterable[tuple[Fault, Array | bool]]


def faults(likelihood: Likelihood, params: Params, row: Row) -> dict[Fault, Array]:
    """Return whether each fault occurs. Those that involve y are left out if it is None."""
    found: dict[Fault, Array] = {}
    for fault, flag in _faults(likelihood, params, row, True):
        found[fault] = found.get(fault, False) | jnp.any(flag)
    return found


def _faults(likelihood: Likelihood, params: Params, row: Row, used: Active) -> Flags:
    if isinstance(likelihood, DensityMixture):
        return _mixture_faults(likelihood, params, row)
    if isinstance(likelihood, WholeLikelihood):
        flags = _whole_faults(likelihood, params, row)
    elif isinstance(likelihood, DistributionLikelihood):
        flags = _distribution_faults(likelihood, params, row)
    else:
        assert isinstance(likelihood, NormalLikelihood)
        flags = _normal_faults(likelihood, params, row)
    return ((fault, used & flag) for fault, flag in flags)


def _normal_faults(likelihood: NormalLikelihood, params: Params, row: Row) -> Flags:
    variances = [component.variance(params, row.x) for component in likelihood.components]
    weights, combined = likelihood.weigh(params, row.x)
    if isinstance(likelihood, MeanMixture):
        yield from _weight_faults(likelihood.weights, params, row.x)
    if isinstance(likelihood, Fused):
        yield Fault("tie"), sum((variance == 0).astype(int) for variance in variances) > 1
        if likelihood.correlation is not None:
            yield from _correlation_faults(likelihood.correlation, params, row.x)
    for component, variance, weight in zip(likelihood.components, variances, weights):
        subject = (
            "The prior on the truth" if component.name is None else f"Model {component.name!r}"
        )
        # An infinite variance excuses the mean, whatever weight a mixture gives it.
        counts = (weight != 0) & (variance != jnp.inf)
        used = jnp.any(counts)
        yield from _input_faults(
            subject, params, row.x, used, [component.mean], [component.variance]
        )
        yield Fault("negative", subject), variance < 0
        yield Fault("variance", subject), jnp.isnan(variance)
        yield Fault("mean", subject), counts & ~jnp.isfinite(component.mean(params, row.x))
        yield Fault("unused", subject), weight == 0
    noise = likelihood.noise(params, row.x)
    yield from _input_faults("noise_variance", params, row.x, True, [likelihood.noise])
    yield Fault("negative", "noise_variance"), noise < 0
    yield Fault("variance", "noise_variance"), jnp.isnan(noise)
    yield Fault("infinite_variance"), combined + noise == jnp.inf
    if row.sigma is not None:
        yield Fault("certain"), (combined + noise == 0) & (row.sigma == 0)


def _distribution_faults(likelihood: DistributionLikelihood, params: Params, row: Row) -> Flags:
    subject, distribution = f"Model {likelihood.name!r}", likelihood.distribution(params, row.x)
    yield from _input_faults(subject, params, row.x, True, likelihood.programs)
    yield Fault("arguments", subject), ~has_valid_arguments(distribution)
    if row.y is not None:
        yield Fault("support", subject), ~is_supported(distribution, row.y)


def _whole_faults(likelihood: WholeLikelihood, params: Params, row: Row) -> Flags:
    yield from _input_faults(f"Model {likelihood.name!r}", params, {}, True, [likelihood.program])
    yield Fault("site", f"Model {likelihood.name!r}"), ~likelihood.program(params, None)[2]
    # In a fit, a mask may excuse a row's faults.
    if likelihood.row is not None and row.y is None:
        yield from _distribution_faults(likelihood.row, params, row)


def _mixture_faults(likelihood: DensityMixture, params: Params, row: Row) -> Flags:
    yield from _weight_faults(likelihood.weights, params, row.x)
    weights, silent = likelihood.weights(params, row.x), []
    for name, member, weight in zip(likelihood.names, likelihood.members, weights):
        yield Fault("negative weight", column=repr(name)), weight < -SIMPLEX_TOLERANCE
        yield Fault("unused", name), weight == 0
        silent.append(weight == 0)
        for fault, flag in _faults(member, params, row, weight != 0):
            # One model may be unable to produce a row, as long as another can.
            if fault.kind in ("infinite_variance", "support"):
                silent[-1] |= jnp.any(flag)
                fault = Fault("unused", name)
            yield fault, flag
    yield Fault("sum"), leave_simplex(weights)
    yield Fault("support", "The mixture"), reduce(jnp.logical_and, silent)


def _weight_faults(weights: TracedFunction, params: Params, x: Inputs) -> Flags:
    yield from _input_faults("weights", params, x, True, [weights])
    yield Fault("weight"), ~jnp.isfinite(jnp.stack(weights(params, x)))


def _correlation_faults(correlation: TracedFunction, params: Params, x: Inputs) -> Flags:
    yield from _input_faults("model_correlation", params, x, True, [correlation])
    matrix = correlation(params, x)
    misshapen = jnp.abs(jnp.append(matrix - matrix.T, jnp.diag(matrix) - 1)).max() > ROUNDING
    _, variance = correlated_fusion_weights(jnp.ones(len(matrix), matrix.dtype), matrix)
    yield Fault("correlation"), misshapen | ~(variance > 0)


def _input_faults(
    subject: str,
    params: Params,
    x: Inputs,
    used: Active,
    finite: Sequence[TracedFunction],
    variances: Sequence[TracedFunction] = (),
) -> Flags:
    """A NaN could pass unseen through a comparison, so look at the columns that are read."""
    outside = [program.reads_out_of_bounds(params, x) for program in (*finite, *variances)]
    yield Fault("index", subject), used & reduce(jnp.logical_or, outside)
    for path, column in jax.tree.leaves_with_path(x):
        fault = Fault("column", subject, "x" + jax.tree_util.keystr(path))
        if any(path in program.inputs(Source.ROW) for program in finite):
            yield fault, used & ~jnp.isfinite(column)
        elif any(path in program.inputs(Source.ROW) for program in variances):
            yield fault, used & jnp.isnan(column)
