"""The record of how a selection turns new rows into its columns."""

import ast
import builtins
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

from bmxjax.selection.design.formula_syntax import parse_formula, restore_names
from bmxjax.selection.design.formulas import FormulaCoding, as_fitted
from bmxjax.selection.design.predictors import Coding, Matrix
from bmxjax.storage.encoding import Record, storable

_NUMPY = {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
_FUNCTIONS = {
    *TRANSFORMS,
    *(f"np.{name}" for name in {*_NUMPY, "clip", "where", "pi", "e"}),
    *(f"contr.{name}" for name in vars(TRANSFORMS["contr"]) if not name.startswith("_")),
}
_SYNTAX = (
    *(ast.Expression, ast.List, ast.Tuple, ast.keyword, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)


def pack(coding: Any) -> Record:
    if isinstance(coding, _LoadedFormula):
        return coding.record
    levels = [storable(factor.tolist()) for factor in coding.factors.values()]
    record = {
        "names": storable(coding.names),
        "levels": dict(zip(storable(coding.factors), levels)),
    }
    if isinstance(coding, Coding):
        return record | {"by_name": coding.by_name}
    spec, (rows, columns) = coding.spec, coding.probes
    return record | {
        "formula": coding.text,
        "terms": [[(f.expr, f.eval_method.value) for f in term.factors] for term in spec.formula],
        "transforms": spec.transform_state,
        "categories": {
            expression: storable(pd.Index(state["categories"], tupleize_cols=False).tolist())
            for expression, (_, state) in spec.encoder_state.items()
            if "categories" in state
        },
        "numeric": sorted(coding.numeric),
        "probes": ({name: storable(rows[name].tolist()) for name in coding.names}, columns),
    }


def unpack(record: Record, model: Any) -> Callable[[Any], Matrix]:
    if "formula" not in record:
        if model is not None:
            raise TypeError("This Selection predicts by itself; leave model= out.")
        return Coding(record["names"], _factors(record), record["by_name"])
    if model is not None and not (isinstance(model, str) and model == record["formula"]):
        raise ValueError(f"model is {model!r}, but the file has {record['formula']!r}.")
    return _LoadedFormula(record, model or "")


@dataclass(frozen=True)
class _LoadedFormula:
    """A formula is Python, so a file's is run only as far as it is plain or was `vouched` for."""

    record: Record
    vouched: str

    def __call__(self, rows: Any) -> Matrix:
        return self._coding(rows)

    @cached_property
    def _coding(self) -> FormulaCoding:
        record, factors = self.record, _factors(self.record)
        terms = [Term(Factor(e, eval_method=how) for e, how in term) for term in record["terms"]]
        self._require_trusted(terms)
        kind = Factor.Kind.CATEGORICAL
        spec = ModelSpec(
            SimpleFormula(terms, _ordering="none"),
            na_action="ignore",
            output="numpy",
            transform_state=record["transforms"],
            encoder_state={e: (kind, {"categories": c}) for e, c in record["categories"].items()},
        )
        names, numeric, (rows, columns) = record["names"], record["numeric"], record["probes"]
        rows = as_fitted(pd.DataFrame(rows), names, factors, numeric)
        with np.errstate(all="ignore"):
            spec = spec.get_model_matrix(rows).model_spec
        return FormulaCoding(record["formula"], spec, names, factors, numeric, (rows, columns))

    def _require_trusted(self, terms: list[Term]) -> None:
        names = self.record["names"]
        given = parse_formula(self.vouched, names).rhs if self.vouched else []
        vouched = {restore_names(factor.expr, "`{}`") for term in given for factor in term.factors}
        for factor in (factor for term in terms for factor in term.factors):
            computed = factor.eval_method is Factor.EvalMethod.PYTHON
            expression = restore_names(factor.expr, "`{}`")
            if computed and expression not in vouched and not _is_plain(factor.expr, names):
                raise ValueError(
                    f"predict would run {expression!r}, which is code from a file. If you trust "
                    f"it, say so with load(path, model={self.record['formula']!r})."
                )


def _is_plain(expression: str, columns: list[str]) -> bool:
    """Return whether it has only arithmetic, formulaic's transforms and elementwise NumPy."""

    def allowed(node: ast.AST) -> bool:
        match node:
            case ast.Call(function):
                return ast.unparse(function) in _FUNCTIONS
            case ast.Attribute():
                return ast.unparse(node) in _FUNCTIONS
            case ast.Name(name):
                return name in columns or not (hasattr(builtins, name) or name.startswith("__"))
            case ast.Constant(value):
                return not set(str(value)) & set("\"'\\")
        return isinstance(node, _SYNTAX)

    tree = ast.parse(sanitize_variable_names(expression, {}, {}), mode="eval")
    return all(map(allowed, ast.walk(tree)))


def _factors(record: Record) -> dict[Any, pd.Index]:
    return {
        name: pd.Index(levels, tupleize_cols=False) for name, levels in record["levels"].items()
    }
