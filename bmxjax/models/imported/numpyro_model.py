"""A NumPyro `model(x, y)` as a `Model`.

Its parameters' shapes and priors may depend on the data, so it is read once the data are known.
What it does with rows cannot be seen in its sites, and is found by running it on altered data,
and from its steps.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import distributions as dist

from bmxjax._compiler.graph import Source
from bmxjax._compiler.integer_overflow import prevent_overflow
from bmxjax._compiler.row_dependence import crosses_rows, stretched
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.imported import RowLikelihood, WholeLikelihood
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.inputs import Inputs, select_accessed_columns, select_columns
from bmxjax.models.data.validation import is_traced
from bmxjax.models.imported import sites
from bmxjax.models.imported.sites import Site, Sites
from bmxjax.models.model import Function, Model, NumPyroModel
from bmxjax.models.priors.distributions import compute_log_densities, has_valid_arguments, unwrapped
from bmxjax.models.priors.packed import Packed
from bmxjax.models.priors.prior import Params
from bmxjax.models.tracing import Signature, trace


class _Layout(eqx.Module):
    """How a model observes y.

    Attributes:
        pointwise: The sites whose terms belong to the rows, or None if some cannot be split so.
        row: The distribution of one row alone, if it is the same as among the others.
        by_row: Whether those distributions make up the whole likelihood.
        observed: How many values of y it observes, or None if a factor hides that.
        columns: The columns of a table x that it may read.
    """

    pointwise: tuple[str, ...] | None = eqx.field(static=True)
    row: Function | None
    by_row: bool = eqx.field(static=True)
    observed: int | None = eqx.field(static=True)
    columns: tuple[Hashable, ...] = eqx.field(static=True)


def read_model(model: NumPyroModel, data: Data, name: str) -> NumPyroModel:
    """Return the model with the parameters and the layout that it has on these data."""
    if data is model.data:
        return model
    read = copy.copy(model)
    read.data = data
    if any(map(is_traced, jax.tree.leaves((data, model.mean)))):
        model.require_read(name)
        return read
    try:
        with jax.core.eval_context():
            data = data.gathered()
            explore = partial(sites.explore, model.function, y=data.y, seed=0)
            data = data.select_columns(_list_columns(select_accessed_columns(data.x, explore)))
            trials = [sites.explore(model.function, data.x, data.y, seed) for seed in range(2)]
            read.prior = sites.read_prior(model.function, data.x, data.y, trials[0])
            read.layout = _layout(model.function, data, trials)
    except Exception as error:
        error.add_note(
            f"The NumPyro model {name!r} is called as model(x, y), with all the rows as JAX "
            "arrays. A data frame comes as a dict of them."
        )
        raise
    return read


def build_likelihood(
    model: NumPyroModel, name: str, full: Mapping[str, str], signature: Signature
) -> Likelihood:
    """`full` gives each parameter's full name."""
    layout, data, dtype = model.layout, model.data, jnp.dtype(signature.dtype)
    assert layout is not None
    assert data is not None
    linked, row = frozenset(full[bare] for bare in model.prior.linked), None
    signature = signature._replace(x=select_columns(signature.x, layout.columns))
    if layout.row is not None:
        program = trace(layout.row, f"Model {name!r}", full, signature, Packed.of)
        row = RowLikelihood(name, program, dtype, linked=linked)
        if layout.by_row:
            return row
    data = data.select_columns(layout.columns).gathered()

    def whole(params: Params, _: None) -> tuple[Any, Any, Any]:
        site_values = {bare: params[name] for bare, name in full.items()}
        found = sites.observed(sites.run(model.function, data.x, data.y, site_values))
        terms = {key: sites.log_terms(site).astype(dtype) for key, site in found.items()}
        rows = [_by_row(terms[key]) for key in layout.pointwise or ()]
        checked = (site["fn"] for site in found.values() if not sites.is_factor(site))
        is_valid = reduce(jnp.logical_and, map(has_valid_arguments, checked), jnp.array(True))
        results = sum(map(jnp.sum, terms.values())), sum(rows) if rows else None
        total, pointwise = jax.tree.map(lambda v: jnp.where(is_valid, v, jnp.nan), results)
        return total, pointwise, is_valid

    types = {k: jax.ShapeDtypeStruct(signature.shapes[k], dtype) for k in full.values()}
    program = TracedFunction.trace(whole, types, None)
    return WholeLikelihood(name, program, row, data.y.shape, linked=linked)


def require_same_observations(names: Sequence[str], models: Sequence[Model], data: Data) -> None:
    """Refuse candidate models whose evidences would be densities of different data."""
    size = len(data) * math.prod(data.y.shape[1:])
    layouts = [getattr(model, "layout", None) for model in models]
    counts = {layout.observed if layout else size: name for name, layout in zip(names, layouts)}
    counts.pop(None, None)
    if len(counts) > 1:
        (few, first), (many, second) = list(counts.items())[:2]
        raise ValueError(
            f"Model {first!r} observes {few} values of y and model {second!r} observes {many}, so "
            "their evidences cannot be compared. Have each observe the same values, once."
        )


class _OneRow(eqx.Module):
    """The distribution at a `site`, when the model runs on one row and a placeholder for its y."""

    model: Callable[..., Any]
    site: str = eqx.field(static=True)
    y: jax.ShapeDtypeStruct = eqx.field(static=True)

    def __call__(self, x: Any, p: Params) -> dist.Distribution:
        rows = jax.tree.map(
            lambda column: column[None], OrderedDict(x) if isinstance(x, dict) else x
        )
        y = np.zeros(self.y.shape, self.y.dtype)
        found = sites.bare(sites.run(self.model, rows, jnp.asarray(y), dict(p))[self.site])
        return found.expand(y.shape[: y.ndim - found.event_dim])


def _layout(model: Callable[..., Any], data: Data, trials: list[Sites]) -> _Layout:
    observed = sites.observed(trials[0])
    reading, separate = _readers_of_y(model, data, trials[0])
    if not reading:
        raise ValueError("The NumPyro model does not observe y. Give its response's site obs=y.")

    def terms(params: Params, rows: tuple[Inputs, Array]) -> list[Array]:
        found = sites.run(model, *rows, params)
        return [sites.log_terms(found[name]) for name in reading]

    params, (xs, ys) = sites.values_of(trials[0]), stretched((data.x, data.y))
    _require_no_overflow(terms, params, (data.x, data.y))
    separate = separate and not crosses_rows(
        lambda p_x, y: terms(p_x[0], (p_x[1], y)), (params, xs), ys
    )
    row, site = None, observed[reading[0]]
    is_alone = separate and len(reading) == 1 and np.array_equal(site["value"], data.y)
    if is_alone and not crosses_rows(terms, params, (xs, ys), or_indices=True):
        y = jax.ShapeDtypeStruct((1, *data.y.shape[1:]), data.y.dtype)
        row = Function.of(_OneRow(model, reading[0], y))
        row = row if _agrees_by_row(row, reading[0], data, trials) else None
    by_row = row is not None and len(observed) == 1 and is_plain(site)
    sizes = [np.size(observed[name]["value"]) for name in reading]
    count = None if any(sites.is_factor(observed[name]) for name in reading) else sum(sizes)
    return _Layout(tuple(reading) if separate else None, row, by_row, count, _list_columns(data.x))


def _list_columns(x: Inputs) -> tuple[Hashable, ...]:
    return tuple(x) if isinstance(x, dict) else ()


def _require_no_overflow(
    terms: Callable[[Params, Any], list[Array]], params: Params, rows: tuple[Inputs, Array]
) -> None:
    """Refuse a model whose integer arithmetic wraps around on these data, as it does in NumPyro."""
    if not any(jnp.issubdtype(column.dtype, jnp.integer) for column in jax.tree.leaves(rows)):
        return
    try:
        program = TracedFunction.trace(terms, params, rows)
        widened = prevent_overflow(program, params, rows)
        expected = None if widened is program else widened(params, rows)
    except Exception:  # The model needs concrete data, and may take them as floats.
        expected = None
        with suppress(Exception):
            expected = terms(params, (jax.tree.map(lambda c: c * 1.0, rows[0]), rows[1]))
    if expected is not None and not all(map(_close, terms(params, rows), expected)):
        raise ValueError(
            "The NumPyro model's integer arithmetic overflows on these data. Convert the integer "
            "columns that it multiplies or raises to a power with .astype(float)."
        )


def _readers_of_y(model: Callable[..., Any], data: Data, trial: Sites) -> tuple[list[str], bool]:
    """Return the sites that change with y, and whether a row's terms follow only its own y."""
    before, index, n = sites.observed(trial), np.arange(len(data)), len(data)
    terms = {name: np.asarray(sites.log_terms(site)) for name, site in before.items()}
    y, separate = np.asarray(data.y), True
    reading: dict[str, None] = {}
    factors = _find_factors_of_y(model, data, trial)
    step = np.ceil(max(1, np.abs(y).max() / 1024)).astype(y.dtype)
    for moved in (index % 2 == 0, index % 2 == 1, index < n / 2, index >= n / 2):
        altered = jnp.asarray((y.T + step * moved).T)
        after = sites.run(model, data.x, altered, sites.values_of(trial))
        for name, site in before.items():
            new = np.asarray(sites.log_terms(after[name]))
            same_value = np.array_equal(site["value"], after[name]["value"], equal_nan=True)
            same_terms = np.array_equal(terms[name], new, equal_nan=True)
            if same_value and same_terms and name not in factors:
                continue
            if not same_value:
                _require_density_of_y(site, after[name], step)
            reading[name] = None
            separate &= new.shape[:1] == (n,) and _close(terms[name][~moved], new[~moved])
    return list(reading), separate


def _find_factors_of_y(model: Callable[..., Any], data: Data, trial: Sites) -> set[str]:
    """Return the factors that are computed from y, even if they are flat in y at this `trial`."""
    names = [name for name, site in sites.observed(trial).items() if sites.is_factor(site)]

    def compute_terms(params: Params, y: Array) -> list[Array]:
        found = sites.run(model, data.x, y, params)
        return [sites.log_terms(found[name]) for name in names]

    if names:
        with suppress(Exception):  # A model that needs a concrete y has no graph.
            graph = TracedFunction.trace(compute_terms, sites.values_of(trial), data.y).graph
            return {
                k for k, variable in zip(names, graph.outputs) if graph.reads(variable, Source.ROW)
            }
    return set()


def _require_density_of_y(site: Site, altered: Site, step: Any) -> None:
    """Refuse a site whose density would be of something else, and so wrong beside other models."""
    name, value = site["name"], np.asarray(site["value"], float)
    if np.prod(np.broadcast_shapes(site["fn"].shape(), value.shape)) > value.size:
        raise ValueError(
            f"The site {name!r} has a distribution of shape {site['fn'].shape()} for values of "
            f"shape {value.shape}, so each would count many times. Flatten an (n, 1) array with "
            ".ravel(), and check the plates."
        )
    slope = np.nanmax(np.abs(np.asarray(altered["value"]) - value)) / step
    if not site["fn"].support.is_discrete and not abs(slope - 1) < 1e-3:
        raise ValueError(
            f"The site {name!r} observes a transform of y, so its evidence would lack a Jacobian. "
            "Observe y itself, as with dist.LogNormal or dist.TransformedDistribution, or "
            "transform the y of Data for every model."
        )


def _agrees_by_row(row: Function, site: str, data: Data, trials: list[Sites]) -> bool:
    """Return whether each row has the same density alone as it has among the others."""
    shapes = jax.tree.map(jnp.shape, sites.values_of(trials[0]))
    signature, names = Signature(shapes, data.x, jnp.result_type(float)), {k: k for k in shapes}
    # The model has run on all the rows, so any error means only that it cannot run on one.
    with suppress(Exception):
        program = trace(row, site, names, signature, Packed.of)
        of_rows = partial(_log_densities_alone, program, data=data)
        for trial in trials:
            plain = trial[site] | {"fn": sites.bare(trial[site]), "scale": None}
            if not _close(of_rows(sites.values_of(trial)), _by_row(sites.log_terms(plain))):
                return False
        return True
    return False


@jax.jit
def _log_densities_alone(program: TracedFunction, params: Params, data: Data) -> Array:
    def of_row(x: Inputs, y: Array) -> Array:
        return compute_log_densities(program(params, x).unpack(masked=False), y[None]).sum()

    return jax.vmap(of_row)(data.x, data.y)


def is_plain(site: Site) -> bool:
    """Return whether no mask or scale changes a site's terms."""
    return site["scale"] is None and not isinstance(unwrapped(site["fn"]), dist.MaskedDistribution)


def _by_row(terms: Array) -> Array:
    return terms.reshape(len(terms), -1).sum(axis=1)


def _close(one: Any, other: Any) -> bool:
    rounding = float(np.finfo(one.dtype).eps) ** 0.6
    return bool(np.allclose(one, other, rtol=rounding, atol=rounding, equal_nan=True))
