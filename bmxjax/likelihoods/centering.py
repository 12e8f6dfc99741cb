"""Keep a log likelihood precise in float32, where its sum over many rows is rounded to about 1.

Each row's term at a reference point is subtracted, which leaves a small sum. That does not
help with a value that all rows share, such as log(sigma), whose one rounding error is multiplied by
n. So each row also sees the parameters dithered by a tiny amount of its own, and its errors differ.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.chunking import chunk_size, row_types
from bmxjax._runtime.row_layouts import Chunk
from bmxjax.likelihoods import totals
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.correlated import is_correlated
from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.models.data.dataset import Data, Row
from bmxjax.models.priors.prior import Params

_MAX_ROUNDING = 0.004
# Dithering moves the work on a parameter into the loop over rows, so it must be little work.
_WIDEST_ROW = 16
_GOLDEN = np.uint32(2654435769)


def needs_precision_correction(
    likelihood: Likelihood, data: Data, log_likelihood: float = 0.0, dtype: DTypeLike = float
) -> bool:
    """Return whether rounding matters in a sum over these data, of about this size."""
    dtype = jnp.result_type(dtype)
    rounding = jnp.finfo(dtype).eps * (data.y.size + abs(log_likelihood))
    has_rows = not (is_correlated(likelihood, data) or isinstance(likelihood, WholeLikelihood))
    return bool(dtype != np.float64 and rounding > _MAX_ROUNDING and has_rows)


def precise_total(likelihood: Likelihood, params: Params, data: Data) -> float:
    """Return the log likelihood, summed on the host in float64."""
    return float(np.asarray(_pointwise(likelihood, params, data)).sum(dtype=float))


@jax.jit
def compute_log_ratios(
    likelihoods: list[Likelihood], params: Params, data: Data, best: Array
) -> Float[Array, " submodels"]:
    """Return each log likelihood less that of the `best`, as sums of each row's differences."""

    def of_row(row: Chunk) -> Array:
        numbered = row.rows._replace(number=row.numbers)
        terms = jnp.stack([likelihood.term(data, params, numbered) for likelihood in likelihoods])
        return row.masked(terms - terms[best])

    zero = jnp.zeros_like(jax.eval_shape(of_row, Chunk(row_types(data.rows), best)))
    size = chunk_size(sum(likelihood.row_width for likelihood in likelihoods))
    return data.row_layout.fold(
        lambda sums, rows: sums + jax.vmap(of_row)(rows).sum(0), zero, data.rows, size
    )


class ReferencePoint(NamedTuple):
    """How far each parameter is dithered, and for each row its share of that and its reference."""

    widths: Params
    dithers: Float[Array, " n"]
    references: Float[Array, " n"]

    @classmethod
    def at(
        cls, likelihood: Likelihood, data: Data, params: Params, widths: Params
    ) -> tuple[ReferencePoint, float]:
        """Return the reference point, and the log likelihood at `params`: the origin of `term`."""
        most = _cost(likelihood, data, params, {})
        # A threshold has no rounding to hide, and dithering it would move rows to its other side.
        smooth = likelihood.smooth_parameters
        widths = {
            name: width
            for name, width in widths.items()
            if name in smooth
            and np.any(width)
            and _cost(likelihood, data, params, {name: width}) <= most
        }
        dithers, references, levels = _columns(likelihood, data, params, widths)
        return cls(widths, dithers, references), float(np.asarray(levels).sum(dtype=float))

    def rows(self, rows: Row) -> tuple[Row, Array, Array]:
        return rows, self.dithers, self.references

    def term(
        self, likelihood: Likelihood, data: Data, params: Params, row: tuple[Row, Array, Array]
    ) -> Float[Array, ""]:
        return _apply_dither(likelihood, data, self.widths, params, row[:2]) - row[2]


def _apply_dither(
    likelihood: Likelihood, data: Data, widths: Params, params: Params, row: tuple[Row, Array]
) -> Float[Array, ""]:
    dithered = {name: params[name] + row[1] * width for name, width in widths.items()}
    return likelihood.term(data, params | dithered, row[0])


def _cost(likelihood: Likelihood, data: Data, params: Params, widths: Params) -> tuple[int, int]:
    """Return how many loops run for each row, and the width of a row if it is wide."""
    row = row_types(likelihood.rows(data)), jnp.zeros(())
    graph = TracedFunction.trace(
        partial(_apply_dither, likelihood, data, widths), params, row
    ).graph
    loops = (
        equation.outputs[0] for equation in graph.equations if equation.name in ("while", "scan")
    )
    return sum(graph.reads(variable, Source.ROW) for variable in loops), max(
        graph.row_width, _WIDEST_ROW
    )


@jax.jit
def _columns(
    likelihood: Likelihood, data: Data, params: Params, widths: Params
) -> tuple[Array, Array, Array]:
    def of_row(row: tuple[Row, Array]) -> tuple[Array, Array, Array]:
        dither = (row[1] * _GOLDEN).astype(float) / 2.0**31 - 1
        term = partial(_apply_dither, likelihood, data, widths, params)
        reference = term((row[0], dither))
        # The mean of opposite dithers is free of them, to first order.
        return dither, reference, (reference + term((row[0], -dither))) / 2

    rows = likelihood.rows(data), jnp.arange(len(data.y), dtype=np.uint32)
    dithers, references, levels = data.row_layout.map(
        of_row, rows, chunk_size(likelihood.row_width)
    )
    return dithers, references, data.row_layout.strip(levels)


_pointwise = jax.jit(totals.pointwise)
