"""Checks that inputs suit a likelihood, outside a fit."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bmxjax._compiler.graph import Path, Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.chunking import row_count
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.lookup_errors import no_column
from bmxjax.likelihoods.normal import Fused
from bmxjax.likelihoods.row_validation import inspect
from bmxjax.likelihoods.validation_errors import ALWAYS, EVER
from bmxjax.models.data.dataset import Row
from bmxjax.models.data.inputs import Inputs, select_columns
from bmxjax.models.data.validation import is_traced, refuse
from bmxjax.models.priors.prior import Params

# A NaN in a distribution's argument shows in the result. These might not.
_SILENT = "column", "index", "negative", "negative weight", "sum", "correlation"


def require_columns(likelihood: Likelihood, x: Inputs) -> None:
    """Raise if `x` lacks what the models read when they were traced."""
    selected = select_columns(x, likelihood.columns)
    for program in likelihood.programs:
        _require_columns(program, x, dict(jax.tree.leaves_with_path(selected)))


def require_valid(
    likelihood: Likelihood, params: Params, x: Inputs, kinds: tuple[str, ...] = _SILENT
) -> None:
    """Raise if `x` gives the models a wrong input, index, variance or weight, unless traced."""
    x = select_columns(x, likelihood.columns)
    if any(map(is_traced, jax.tree.leaves((likelihood, params, x, jnp.zeros(()))))):
        return
    if isinstance(likelihood, Fused) and not likelihood.weighting:
        varying = any(program.inputs(Source.ROW) for program in likelihood.variances)
        finite = all(np.isfinite(column).all() for column in jax.tree.leaves(jax.device_get(x)))
        if finite and not (varying or any(program.lookups for program in likelihood.programs)):
            return
    report = inspect(likelihood, [params], Row(x, None, None))
    for kind in kinds:
        for fault, row in zip(report.faults, report.rows[0]):
            if fault.kind == kind and row < row_count(x):
                message = (EVER | ALWAYS)[kind]
                raise ValueError(message.format(**fault._asdict(), row=f"{row} of x", at=""))


def _require_columns(program: TracedFunction, x: Inputs, given: dict[Path, Array]) -> None:
    for path, traced in program.inputs(Source.ROW).items():
        label, dtype = "x" + jax.tree_util.keystr(path), traced.dtype
        if path not in given:
            if path and isinstance(x, dict):
                raise no_column("A model", path[0].key, x)
            form = "a dict or data frame" if path else "an array"
            raise TypeError(f"x must be {form}, as it was in the fit.")
        if given[path].shape[1:] != traced.shape:
            raise ValueError(
                f"{label} has shape {given[path].shape}, but each row had shape {traced.shape} "
                "in the fit. The first axis must run over the new points."
            )
        if not jnp.issubdtype(dtype, jnp.floating):
            rule = f"it held values of type {dtype} in the fit"
            refuse(lambda c, to=dtype: np.nan_to_num(c).astype(to) != c, given[path], label, rule)
