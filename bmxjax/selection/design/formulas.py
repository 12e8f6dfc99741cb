"""Formulas such as "y ~ a * b + C(c)", through formulaic."""

import re
import warnings
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError
from jaxtyping import Bool

from bmxjax.models.data.tables import require_unique_names
from bmxjax.models.data.units import Unit
from bmxjax.selection.design import tables
from bmxjax.selection.design.formula_syntax import (
    get_alias,
    parse_formula,
    require_unambiguous,
    restore_names,
    takes_statistic,
)
from bmxjax.selection.design.predictors import Matrix, Predictors
from bmxjax.selection.space import Terms

_SPACED_PROBES = 12
# Each evaluation of a formula takes milliseconds, so past this many, probe rows go in groups.
_MAX_PROBE_GROUPS = 32
# R's functions that formulaic lacks.
_HINTS = {
    "offset": " Give an offset as offset=.",
    "factor": " Write a factor as C(...).",
    "cbind": " Make the successes the response, with family='binomial' and trials=.",
}


def from_formula(
    text: str, frame: pd.DataFrame, reserved: Collection[Hashable], units: Mapping[Hashable, Unit]
) -> tuple[Predictors, pd.Series]:
    """Return the predictors and the response. A dot stands for every column not `reserved`."""
    frame = _with_text_names(frame)
    available = [name for name in frame.columns if name not in reserved]
    with _explained(text):
        formula = parse_formula(text, available)
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", None)
    if left is None or right is None or isinstance(left, tuple) or isinstance(right, tuple):
        raise ValueError(f"The formula {text!r} must be one response, a ~, and then the terms.")
    with _explained(text):
        is_numeric = {name: dtype.kind in "iuf" for name, dtype in frame.dtypes.items()}
        require_unambiguous(text, is_numeric, units)
    if "1" not in map(str, right):
        raise ValueError(f"The formula {text!r} removes the intercept, which is in every model.")
    names = _variables(right, frame)
    for name in set(names) & set(_variables(left, frame)) & {restore_names(str(left[0]))}:
        raise ValueError(f"The response {name!r} is among the terms of {text!r}; remove it.")

    factors = {}
    for name in names:
        pattern = rf"\bC\(\s*(`|Q\(['\"])?{re.escape(name)}(`|['\"]\))?\s*[,)]"
        if (declared := bool(re.search(pattern, text))) or not tables.holds_numbers(frame[name]):
            factors[name] = tables.levels(frame[name], f"Column {name!r}", declared)
    numeric = {name for name in factors if frame[name].dtype.kind in "biuf"}
    cleaned = as_fitted(frame, names, factors, numeric)
    with _explained(text):
        evaluated, response = _evaluate(right, cleaned), _response(left, frame)
    matrix = np.asarray(evaluated, float)[:, 1:]
    indices = _choose_probe_rows(evaluated.model_spec, cleaned, matrix)
    probes = cleaned.iloc[indices], matrix[indices]
    coding = FormulaCoding(text, evaluated.model_spec, names, factors, numeric, probes)
    terms = coding.terms()
    require_unique_names(terms.columns, f"The design of {text!r}")
    return Predictors(matrix, terms, coding), response


def _with_text_names(frame: pd.DataFrame) -> pd.DataFrame:
    if all(isinstance(name, str) for name in frame.columns):
        return frame
    return tables.as_frame(frame.set_axis([*map(str, frame.columns)], axis=1), "data")


def _choose_probe_rows(spec: ModelSpec, frame: pd.DataFrame, matrix: Matrix) -> np.ndarray:
    """Return the rows at which a term that reads other rows shows it, such as a clipped extreme."""
    computed = [term for term in spec.formula if any(map(_is_computed, term.factors))]
    if not computed:
        return np.zeros(0, int)
    outputs = [matrix[:, index - 1] for term in computed for index in spec.term_indices[term]]
    inputs = [frame[name] for name in _variables(computed, frame)]
    columns = [np.asarray(array) for array in (*inputs, *outputs) if array.dtype.kind in "biuf"]
    extremes = [index for column in columns for index in (column.argmin(), column.argmax())]
    return np.unique([*np.linspace(0, len(frame) - 1, _SPACED_PROBES).astype(int), *extremes])


def _is_computed(factor: Any) -> bool:
    return bool(factor.eval_method.value == "python")


def _restore_factor_name(factor: Any) -> str:
    return restore_names(factor.expr, "`{}`" if _is_computed(factor) else "{}")


def _response(side: Any, frame: pd.DataFrame) -> Any:
    if (name := restore_names(side[0].factors[0].expr)) in frame.columns:
        return frame[name]
    # Checked first, or a comparison such as I(y > 0) would turn a missing value into a 0.
    names = _variables(side, frame)
    factors = {
        name: tables.levels(frame[name], f"Column {name!r}", declared=True)
        for name in names
        if not tables.holds_numbers(frame[name])
    }
    return _evaluate(side, as_fitted(frame, names, factors, ()))


@dataclass(frozen=True)
class FormulaCoding:
    """`numeric` are the factors that were numbers. `probes` are a few rows, and their columns."""

    text: str
    spec: ModelSpec
    names: list[str]
    factors: Mapping[str, pd.Index]
    numeric: Collection[str]
    probes: tuple[pd.DataFrame, Matrix]

    def terms(self) -> Terms:
        widths = {term: len(columns) for term, columns in self.spec.term_indices.items()}
        terms = [term for term, width in widths.items() if width and str(term) != "1"]
        indices = {frozenset(term.factors): index for index, term in enumerate(terms)}
        needs = [
            (index, indices[frozenset(part)])
            for factors, index in indices.items()
            for size in range(1, len(factors))
            for part in combinations(factors, size)
            if frozenset(part) in indices
        ]
        return Terms(
            [":".join(map(_restore_factor_name, term.factors)) for term in terms],
            self._column_names,
            np.array([widths[term] for term in terms], int),
            np.array(needs, int).reshape(-1, 2),
        )

    def __call__(self, rows: Any) -> Matrix:
        if isinstance(rows, pd.Series):
            rows = rows.to_frame() if self.names == [rows.name] else rows.to_frame().T
        frame = _with_text_names(tables.as_frame(rows, "X"))
        tables.require_columns(frame, self.names, "X")
        cleaned = as_fitted(frame, self.names, self.factors, self.numeric)
        matrix, (probe_rows, expected) = self._encoded(cleaned), self.probes
        if len(probe_rows) and len(cleaned):
            # Beside each other, the new rows and the probes must both come out as they did apart.
            joint = self._encoded(pd.concat([probe_rows, cleaned]))
            differs = _find_differences(joint, np.vstack([expected, matrix]))
            for index in np.flatnonzero(self._reads_other_rows | differs):
                raise ValueError(
                    f"The column {self._column_names[index]!r} depends on rows other than its own, "
                    "so new rows would be coded unlike the fitted ones. Fit with center(...) or "
                    "scale(...), which remember the data, or make it a column of the frame."
                )
        return matrix

    @cached_property
    def _column_names(self) -> list[str]:
        factors = {f.expr: f for term in self.spec.formula for f in term.factors if _is_computed(f)}
        names = list(self.spec.column_names[1:])
        for expression in sorted(factors, key=len, reverse=True):
            if (restored := _restore_factor_name(factors[expression])) != expression:
                names = [name.replace(expression, restored) for name in names]
        return [restore_names(name) for name in names]

    def _encoded(self, cleaned: pd.DataFrame) -> Matrix:
        with _explained(self.text):
            matrix = self.spec.get_model_matrix(cleaned.reset_index(drop=True))
        return np.asarray(matrix, float)[:, 1:]

    @cached_property
    def _reads_other_rows(self) -> Bool[np.ndarray, " columns"]:
        """Which columns, such as I(a - a.mean()), come out otherwise for a few rows alone."""
        rows, expected = self.probes
        groups = np.array_split(np.arange(len(rows)), min(len(rows), _MAX_PROBE_GROUPS))
        differs = _find_differences(
            np.vstack([self._encoded(rows.iloc[g]) for g in groups]), expected
        )
        # A statistic may leave every fitted row unchanged, as a wide clip does.
        for term, indices in self.spec.term_indices.items():
            if any(takes_statistic(factor.expr) for factor in term.factors if _is_computed(factor)):
                differs[np.subtract(indices, 1)] = True
        return differs


def _find_differences(actual: Matrix, expected: Matrix) -> Bool[np.ndarray, " columns"]:
    scale = np.max(np.abs(expected), axis=0, initial=0, where=np.isfinite(expected))
    return ~np.isclose(actual, expected, 0, 1e-9 * scale, equal_nan=True).all(axis=0)


def _variables(side: Any, frame: pd.DataFrame) -> list[str]:
    """Return the columns that one side of a formula reads."""
    names = []
    for term in side:
        for factor in term.factors:
            if not _is_computed(factor):
                if factor.eval_method.value == "lookup":
                    names.append(restore_names(factor.expr))
                    tables.require_columns(frame, names[-1:], "the formula")
                continue
            quoted = re.findall(r"\bQ\(['\"](.+?)['\"]\)", factor.expr)
            # The name of a function or of an attribute is no column.
            bare = re.findall(
                r"(?<![.\w])[^\W\d]\w*+(?!\s*\()", re.sub(r"'[^']*'|\"[^\"]*\"", "", factor.expr)
            )
            read = (*quoted, *map(restore_names, bare))
            names += [name for name in read if name in frame.columns]
    return list(dict.fromkeys(names))


def as_fitted(
    frame: pd.DataFrame, names: list[str], factors: Mapping[str, pd.Index], numeric: Collection[str]
) -> pd.DataFrame:
    """Give each column the type that it had in the fit, since formulaic codes it by its type."""
    columns: dict[str, Any] = {}
    for name in names:
        column, label = frame[name], f"Column {name!r}"
        if name not in factors:
            columns[name] = tables.numbers(column, label)
            continue
        codes = tables.codes(column, factors[name], label)
        # Levels of a nullable or a narrow dtype would pass it on to the matrix.
        levels = pd.Index(factors[name].tolist(), tupleize_cols=False)
        # A column of numbers may stand both in C(...) and outside it.
        columns[name] = (
            levels.to_numpy()[codes]
            if name in numeric
            else pd.Categorical.from_codes(codes, levels)
        )
    columns |= {get_alias(name): column for name, column in columns.items()}
    return pd.DataFrame(columns, index=range(len(frame)))


def _evaluate(side: Any, frame: pd.DataFrame) -> Any:
    return side.get_model_matrix(frame, na_action="ignore", output="numpy")


@contextmanager
def _explained(text: str) -> Iterator[None]:
    try:
        # A NaN is refused later, with its column and row.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)  # It codes them as the first level.
            yield
    except (FormulaicError, SyntaxError, DataMismatchWarning) as error:
        reason = restore_names(str(error))
        if isinstance(error, DataMismatchWarning):
            found = re.search(r"\{.*\}", reason)
            reason = f"the levels of a C(...) in it lack {found[0] if found else 'some values'}."
        hints = "".join(hint for call, hint in _HINTS.items() if re.search(rf"\b{call}\(", text))
        raise ValueError(f"The formula {text!r} cannot be used: {reason}{hints}") from error
