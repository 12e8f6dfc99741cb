"""Parse a formula, and refuse one that does not mean what it appears to mean."""

import ast
import keyword
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from formulaic import Formula
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from bmxjax.models.data.units import Unit, require_unit

_ALIAS = re.compile(r"_bmxjax_([0-9a-f]*)_")
# A name in backticks, a bare name that is not ASCII, or a string.
_TOKEN = re.compile(r"""`([^`]*)`|(\w*[^\W\x00-\x7f]\w*)|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_STATISTICS = {"mean", "median", "std", "var", "quantile", "percentile", "min", "max", "sum"}
# These remember the values of their options.
_SPLINES = {"bs", "cc", "cr", "cs"}


def get_alias(name: str) -> str:
    """Return an identifier for a column. formulaic gives `a b` and `a-b` the same one."""
    is_plain = name.isidentifier() and not keyword.iskeyword(name)
    is_plain &= unicodedata.is_normalized("NFKC", name)  # Python would normalise it.
    return name if is_plain else f"_bmxjax_{name.encode().hex()}_"


def restore_names(text: str, template: str = "{}") -> str:
    """Return `text` with each alias replaced by its column's name in `template`."""
    return _ALIAS.sub(lambda match: template.format(bytes.fromhex(match[1]).decode()), text)


def parse_formula(text: str, columns: Sequence[str]) -> Any:
    """Return the formula in terms of aliases. A dot stands for the `columns`."""
    return Formula(_substitute_aliases(text), _context=_build_context(columns))


def require_unambiguous(
    text: str, is_numeric: Mapping[str, bool], units: Mapping[Hashable, Unit]
) -> None:
    """Raise if an operator or a function of the formula would not act as it does in arithmetic.

    `is_numeric` has an entry for each column of the data, and `units` for each that has one.
    """
    context: dict[str, Any] = _build_context(list(is_numeric)) | {
        "__formulaic_variables_used_lhs__": []
    }
    numeric = {get_alias(name) for name, flag in is_numeric.items() if flag}
    text_units = {str(name): unit for name, unit in units.items()}
    root: Any = DefaultFormulaParser().get_ast(_substitute_aliases(text), context=context)
    if isinstance(root.args[0], ASTNode):
        response = text.partition("~")[0].strip().replace("^", "**").replace(":", " * ")
        raise ValueError(
            f"The formula {text!r} must be one response, a ~, and then the terms. Operators on the "
            f"left are not arithmetic; for that write I({response})."
        )
    for node in _iterate_nodes(root):
        is_operator = isinstance(node, ASTNode)
        if (
            problem := _check_operator(node, context, numeric)
            if is_operator
            else _check_token(node)
        ):
            raise ValueError(f"In the formula {text!r}, {restore_names(problem, '`{}`')}")
        if units and not is_operator and node.kind.value == "python":
            _require_equal_units(node.token, text_units)


def takes_statistic(expression: str) -> bool:
    """Return whether a Python expression reduces a column to a number, as `x.mean()` does."""
    pending: list[ast.AST] = [ast.parse(_substitute_aliases(expression), mode="eval")]
    while pending:
        node = pending.pop()
        if not isinstance(node, ast.Call):
            pending += ast.iter_child_nodes(node)
            continue
        owner, _, name = ast.unparse(node.func).rpartition(".")
        if name.removeprefix("nan") in _STATISTICS and owner != "contr":
            # With a list of columns, or with several numbers, it acts within each row.
            is_function = owner in ("", "np") and bool(node.args)
            is_rowwise = is_function and isinstance(node.args[0], ast.List | ast.Tuple)
            if not (is_rowwise or (owner == "" and len(node.args) > 1)):
                return True
        pending += node.args[:1] if name in _SPLINES else ast.iter_child_nodes(node)
    return False


def _substitute_aliases(text: str) -> str:
    return _TOKEN.sub(lambda m: m[0] if m.lastindex is None else get_alias(m[m.lastindex]), text)


def _build_context(columns: Sequence[str]) -> dict[str, Any]:
    return {"__formulaic_variables_available__": [get_alias(name) for name in columns]}


def _iterate_nodes(root: ASTNode) -> Iterator[Any]:
    pending: list[Any] = [root]  # A long sum is too deep for recursion.
    while pending:
        yield (node := pending.pop())
        pending += node.args if isinstance(node, ASTNode) else []


def _check_operator(node: ASTNode, context: dict[str, Any], numeric: Collection[str]) -> str | None:
    symbol = node.operator.symbol
    if symbol not in ("-", "^", "**", "*", ":", "/"):
        return None
    *others, right = ([*map(str, arg.to_terms(context=context))] for arg in node.args)
    left = others[0] if others else []
    if symbol == "-":
        present = {frozenset(term.split(":")) for term in (*left, "1")}
        for term in (term for term in right if frozenset(term.split(":")) not in present):
            return (
                f"'- {term}' removes a term that is not there. Check its name, or write the whole "
                "difference inside I(...)."
            )
    elif symbol == "/":
        if len(left) == len(right) == 1 and left[0] in numeric and right[0] in numeric:
            return (
                f"{left[0]}/{right[0]} nests one term in another. Write a ratio as "
                f"I({left[0]} / {right[0]}), or the nesting as {left[0]} + {left[0]}:{right[0]}."
            )
    elif symbol in ("*", ":") and (name := _find_repeated_factor(node, numeric)):
        return (
            f"{name} is twice in one interaction, which has it only once. Write a power inside "
            f"I(...), as in I({name} ** 2)."
        )
    elif len(left) == 1 and (symbol in ("^", "**") or left == right):
        power = right[0] if symbol in ("^", "**") else "2"
        example = f", as in I({left[0]} ** {power})" if left[0] in numeric else ""
        return (
            f"{left[0]}{symbol}{right[0]} is an interaction of a term with itself, which is that "
            f"term again. Write a power inside I(...){example}."
        )
    return None


def _find_repeated_factor(node: ASTNode, numeric: Collection[str]) -> str | None:
    """Return a numeric column that occurs twice in a product such as `a * b * a`."""
    pending: list[Any] = [node]
    names = []
    while pending:
        if not isinstance(operand := pending.pop(), ASTNode):
            names.append(operand.token)
        elif operand.operator.symbol in ("*", ":"):
            pending += operand.args
    return next((name for name in names if name in numeric and names.count(name) > 1), None)


def _require_equal_units(expression: str, units: Mapping[str, Unit]) -> None:
    """Raise if the Python `expression` adds, subtracts or compares columns of different units."""

    def list_summands(node: ast.AST) -> list[str]:
        match node:
            case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.Compare(left, _, [right]):
                return list_summands(left) + list_summands(right)
            case ast.Name(name) if restore_names(name) in units:
                return [restore_names(name)]
        return []

    for node in ast.walk(ast.parse(expression, mode="eval")):
        for first, second in pairwise(list_summands(node)):
            label = f"In {restore_names(expression, '`{}`')}, column {second!r}"
            require_unit(units[second], units[first], label, f"column {first!r}", True)


def _check_token(token: Any) -> str | None:
    if token.kind.value != "python":
        return None
    tree = ast.parse(token.token, mode="eval")
    if isinstance(tree.body, ast.Call) and ast.unparse(tree.body.func) == "lag":
        return (
            f"{token.token} has no value in the first rows. Add the column to the frame with "
            "shift(), and drop those rows."
        )
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(ast.Compare() as left, ast.Add(), ast.Compare()):
                return (
                    f"the + in {token.token} is a logical or. For a count, write its first "
                    f"condition as 1 * ({ast.unparse(left)}); for either condition, write |."
                )
            case ast.Call(ast.Name("exp10"), [argument]):
                return (
                    "exp10 would raise its argument to the tenth power. For a power of ten, write "
                    f"I(10 ** ({ast.unparse(argument)}))."
                )
            case ast.BinOp(left, ast.BitXor(), ast.Constant() | ast.Name() | ast.UnaryOp()):
                if not isinstance(left, ast.Compare):
                    return f"the ^ in {token.token} is an exclusive or. For a power, write **."
    return None
