"""One pass over the rows that finds the first at which each thing goes wrong."""

from collections.abc import Sequence
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.chunking import chunk_size, row_count, row_types
from bmxjax._runtime.flat import Flat
from bmxjax._runtime.kahan_sum import KahanSum
from bmxjax._runtime.row_layouts import Chunk, DenseRows, RowLayout, RowSlice, ShardedRows, add_up
from bmxjax._runtime.summation import is_worth_tuning
from bmxjax.likelihoods.base import ANONYMOUS, Likelihood
from bmxjax.likelihoods.validation_errors import Fault, faults
from bmxjax.models.data.dataset import Row
from bmxjax.models.data.validation import Numbers
from bmxjax.models.priors.prior import Params, anonymize_keys

# For code that takes far longer to optimise than to run.
UNOPTIMISED = {"xla_backend_optimization_level": 0}


class Report(eqx.Module):
    """What one pass found."""

    faults: tuple[Fault, ...] = eqx.field(static=True)
    rows: Int[Numbers, "*passes faults"]  # The first row with each fault, or n.
    log_likelihood: Float[Numbers, "*passes"]  # Of independent rows, neither hoisted nor reordered.


def inspect(
    likelihood: Likelihood, trials: Sequence[Params], rows: Row, row_layout: RowLayout | None = None
) -> Report:
    """Inspect every row at each trial, along a first axis.

    `rows.y` may be None, and `rows.sigma` None or one number.
    """
    n = row_count(rows.x)
    of_trial = _optimised if is_worth_tuning(n) or not on_cpu() else _quick
    names = [name for name in trials[0] if name not in {f.label for f in likelihood.host_functions}]
    shared = Flat.of((likelihood.anonymous(names), rows, row_layout or DenseRows(n)))
    # Shards must get their calls in one order.
    wait = jax.block_until_ready if isinstance(row_layout, ShardedRows) else lambda report: report
    reports = jax.device_get([wait(of_trial(shared, anonymize_keys(p, names))) for p in trials])
    naming = repr(ANONYMOUS), repr(likelihood.names[0])
    return Report(
        tuple(f._replace(subject=f.subject.replace(*naming)) for f in reports[0].faults),
        np.array([report.rows for report in reports]),
        np.array([report.log_likelihood for report in reports]),
    )


@jax.jit
def inspect_slices(
    likelihood: Likelihood, params: Params, rows: Row, row_slices: RowSlice
) -> Report:
    """Return the reports of a batch's data sets, along a first axis."""
    size = max(1, chunk_size(likelihood.row_width) // row_slices.block)
    return DenseRows(len(row_slices.n)).map(
        partial(_inspect, likelihood, params, rows), row_slices, size
    )


def _inspect(likelihood: Likelihood, params: Params, rows: Row, row_layout: RowLayout) -> Report:
    kinds: list[Fault] = []
    common = rows.sigma if rows.sigma is not None and rows.sigma.ndim == 0 else None
    rows = rows if common is None else rows._replace(sigma=None)

    def of_row(chunk: Chunk) -> tuple[Array, Array]:
        row = chunk.rows if common is None else chunk.rows._replace(sigma=common)
        local = likelihood.local(params, chunk.numbers)
        found = faults(likelihood, local, row)
        kinds[:] = found
        term = jnp.zeros(()) if row.y is None else likelihood.log_density(local, row)
        flags = chunk.masked(jnp.stack(list(found.values())))
        return jnp.where(flags, chunk.numbers, row_layout.n), chunk.masked(term)

    def merge(parts: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        return parts[0].min(axis=0), add_up(parts[1])

    def update(carry: tuple[Array, KahanSum], chunk: Chunk) -> tuple[Array, KahanSum]:
        firsts, total = merge(jax.vmap(of_row)(chunk))
        return jnp.minimum(carry[0], firsts), carry[1].plus(total)

    jax.eval_shape(of_row, Chunk(row_types(rows), jnp.zeros((), int)))
    start = jnp.full(len(kinds), row_layout.n, int), KahanSum.starting(jnp.zeros(()))
    size = chunk_size(likelihood.row_width)
    firsts, total = row_layout.fold(update, start, rows, size, merge)
    return Report(tuple(kinds), firsts, total.value)


def _inspect_flat(shared: Flat, params: Params) -> Report:
    likelihood, rows, row_layout = shared.tree()
    return _inspect(likelihood, params, rows, row_layout)


_optimised, _quick = jax.jit(_inspect_flat), jax.jit(_inspect_flat, compiler_options=UNOPTIMISED)
