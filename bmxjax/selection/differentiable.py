"""Enumerated inclusion probabilities, as a pure function that JAX can transform."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bmxjax.kernels.subsets import regress_subsets
from bmxjax.kernels.sweep import least_pivot, sweep
from bmxjax.models.data.labels import get_column_labels, require_aligned_rows
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.validation import Numbers, is_traced, not_finite, refuse
from bmxjax.selection import model_priors, slabs
from bmxjax.selection.conjugate.evidence import Evidence, evidence_of
from bmxjax.selection.design.collinearity import require_resolvable
from bmxjax.selection.design.matrix import MIN_ROWS, standardise
from bmxjax.selection.space import Terms

# A derivative keeps several arrays with a number for every model.
_MAX_COLUMNS = 22


def inclusion_probabilities(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"],
    *,
    slab: slabs.Slab | None = None,
    model_prior: model_priors.ModelPrior | None = None,
    always: Iterable[Any] | int | None = None,
) -> Float[Array, " p"]:
    """Return each column's posterior probability in a Gaussian regression, as `select` gives it.

    It works under `jit` and `vmap`, and has first and second derivatives in X, y, and the numbers
    in the slab and the model prior. Traced data cannot be checked: a NaN or a constant gives NaN.

    Args:
        X: The columns, of which at most 22 are not in `always`.
        y: The response.
        slab: One of `bmxjax.slabs`; by default `ZellnerSiow()`.
        model_prior: One of `bmxjax.model_priors`; by default `BetaBinomial(1, 1)`.
        always: The columns that every model has, by index or name.
    """
    slab = slabs.ZellnerSiow() if slab is None else slab
    if not isinstance(slab, slabs.Slab):
        raise TypeError(
            f"slab must be one of bmxjax.slabs, whose evidence has a formula; got {slab!r}. "
            "select takes a NumPyro distribution."
        )
    prior, columns = model_priors.or_default(model_prior), get_column_labels(X)
    X, y = _checked(X, y)
    (n, p), dtype = X.shape, jnp.result_type(float, *(a for a in (X, y) if a.dtype.kind == "f"))
    names: list[Any] = [f"x{index}" for index in range(p)] if columns is None else list(columns)
    _require_regular(X, y, names, None if isinstance(slab, slabs.Normal) else dtype)
    terms = Terms(names, names, np.ones(p, int))
    forced = terms.mask(() if always is None else always, "always")
    (optional,) = np.nonzero(~forced)
    if len(optional) > _MAX_COLUMNS:
        raise ValueError(
            f"X has {len(optional)} columns besides those in always, and at most {_MAX_COLUMNS} "
            "can be enumerated in one pure function. Use select."
        )
    size_weights = prior.log_size_weights(len(optional))
    if prior.max_size is not None:
        size_weights = size_weights[: prior.max_size + 1]
    log_odds = prior.log_odds(names, terms.named(forced))[optional]
    evidence = evidence_of(slab, n, float(jnp.finfo(dtype).eps), p)
    arguments = jax.tree.map(
        partial(jnp.asarray, dtype=dtype), (X, y, evidence, log_odds, size_weights)
    )
    return _inclusion(*arguments, tuple(forced.tolist()))


def _checked(X: Any, y: Any) -> tuple[Numbers, Numbers]:
    require_aligned_rows({"X": X, "y": y})
    X, y = read_array(X, "X"), read_array(y, "y")
    if X.ndim != 2 or y.shape != X.shape[:1] or len(y) < MIN_ROWS or not X.size:
        raise ValueError(
            f"X has shape {X.shape} and y {y.shape}; they must be (n, p) and (n,), with at least "
            f"{MIN_ROWS} rows. Use jax.vmap for several responses."
        )
    for values, label in [(X, "X"), (y, "y")]:
        refuse(not_finite, values, label, "drop such rows, or fill them in")
    return X, y


def _require_regular(X: Numbers, y: Numbers, names: list[Any], dtype: Any) -> None:
    """Refuse constant columns, and with a `dtype`, those that it cannot tell from dependent."""
    if not (is_traced(X) or is_traced(y)):
        design = standardise(np.asarray(X, float), np.asarray(y, float), None, names, True)
        if dtype is not None:
            require_resolvable(design, names, least_pivot(dtype))


@partial(jax.jit, static_argnums=5)
def _inclusion(
    X: Float[Array, "n p"],
    y: Float[Array, " n"],
    evidence: Evidence,
    log_odds: Float[Array, " optional"],
    size_weights: Float[Array, " sizes"],
    forced: tuple[bool, ...],
) -> Float[Array, " p"]:
    always, ridge = np.array(forced), evidence.ridge
    gram = _correlations(jnp.column_stack([X[:, always], X[:, ~always], y]))
    is_valid = jnp.isfinite(gram).all()
    if ridge is not None:
        gram += jnp.diag(jnp.full(len(gram), ridge).at[-1].set(0))
    for _ in range(always.sum()):
        is_valid &= gram[0, 0] > least_pivot(gram.dtype)
        gram = sweep(gram, 0)[1:, 1:]
    bonus = jnp.zeros_like(log_odds) + (0 if ridge is None else jnp.log(ridge) / 2)
    subsets = regress_subsets(gram, bonus, ridge is not None)
    log_priors, sizes = _log_priors(log_odds, size_weights)
    log_factors = evidence.log_bayes_factor(sizes + int(always.sum()), subsets.residuals)
    weights = jax.nn.softmax(subsets.log_weights + log_priors + log_factors)

    # The upper half of the subsets has the last column, and folding the halves drops that column.
    result = jnp.ones(len(always), gram.dtype)
    for column in np.flatnonzero(~always)[::-1]:
        without, within = jnp.split(weights, 2)
        result, weights = result.at[column].set(within.sum()), without + within
    return jnp.where(is_valid, result, jnp.nan)


def _correlations(columns: Float[Array, "n m"]) -> Float[Array, "m m"]:
    columns -= columns[:1]  # Then a constant is exactly 0, and a large offset is gone.
    columns -= columns.mean(axis=0, keepdims=True)
    columns /= jax.lax.stop_gradient(jnp.abs(columns).max(axis=0, keepdims=True))
    products = jnp.dot(columns.T, columns, precision="highest")
    scales = jax.lax.rsqrt(jnp.diag(products))
    return jnp.where(np.eye(len(products)), 1, products * jnp.outer(scales, scales))


def _log_priors(
    log_odds: Float[Array, " m"], size_weights: Float[Array, " sizes"]
) -> tuple[Float[Array, " subsets"], Float[Array, " subsets"]]:
    """Return each subset's log prior and size. The prior does not count a certain column."""
    total, sizes = jnp.zeros((2, 1), log_odds.dtype)
    for odds in log_odds:
        certain = odds == jnp.inf
        without, within = jnp.where(certain, -jnp.inf, 0), jnp.where(certain, 0, odds)
        total, sizes = jnp.append(total + without, total + within), jnp.append(sizes, sizes + 1)
    counts = jnp.maximum(sizes.astype(int) - jnp.sum(log_odds == jnp.inf), 0)
    return total + size_weights.take(counts, mode="fill", fill_value=-jnp.inf), sizes
