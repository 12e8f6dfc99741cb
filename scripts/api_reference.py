"""Write docs/api.md from the signatures and docstrings of the public names."""

import inspect
import re
import textwrap
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import bmxjax

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PREFACE = """# API reference

`python scripts/api_reference.py` writes this page from the docstrings."""

# Users are handed these, and never call their constructors.
RESULTS = {
    *("ConvergenceWarning", "DataBatch", "Optimum", "Posterior", "PosteriorBatch", "Prediction"),
    *("Scores", "Selection", "Selections", "Stack", "Unconstrained"),
    *("Calibration", "Simulations"),
}
# These have no underscore because the package's layers call them. They are no promise to users.
INTERNAL = {
    *("aligned", "arranged", "complete", "counting", "row_layout", "joined", "likelihoods"),
    *("objective", "of", "padded", "probabilities", "replaced", "rows", "shards", "spans"),
    *(
        "get_column_names",
        "observation_shape",
        "summary_table",
        "take",
        "visible",
        "weighted_components",
    ),
}


def reference():
    entries = dict(public(bmxjax))
    links = (f"[`{name}`](#{anchor(name, entries)})" for name in entries if "." not in name)
    owners = {}
    sections = [block for name, value in entries.items() for block in section(name, value, owners)]
    return "\n\n".join(filter(None, [PREFACE, " ·\n".join(links), *sections])) + "\n"


def anchor(name, names):
    """Anchors ignore case, so a second heading, such as stack after Stack, gets a number."""
    index = [other for other in names if other.lower() == name.lower()].index(name)
    return name.lower() + (f"-{index}" if index else "")


def public(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        yield prefix + name, value
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}{name}.")


def section(name, value, owners):
    yield f"{'#' * (2 + name.count('.'))} {name}"
    if callable(value) and name not in RESULTS:
        yield (
            "```text\n"
            + textwrap.fill(name + signature(value), 100, subsequent_indent="    ")
            + "\n```"
        )
    yield markdown(value)
    # Slabs, model priors and weights are only passed to other calls.
    if inspect.isclass(value) and "." not in name:
        yield from members(name, value, owners)


def members(name, kind, owners):
    """`owners` has the class under which each member already stands, so that it stands once."""
    ours = [base for base in kind.__mro__[::-1] if base.__module__.startswith("bmxjax")]
    found = {label: each for base in ours for label, each in vars(base).items()}
    shared = defaultdict(list)
    for label, each in found.items():
        is_property = isinstance(each, property | cached_property)
        if (
            label.startswith("_")
            or label in INTERNAL
            or not (is_property or inspect.isroutine(each))
        ):
            continue
        if (owner := owners.setdefault(each, name)) != name:
            shared[owner].append(f"`{label}`")
        elif is_property:
            yield from (f"**`{name}.{label}`**", markdown(each))
        else:
            method = getattr(kind, label)
            yield from (f"**`{name}.{label}{signature(method)}`**", markdown(method))
    for owner, labels in shared.items():
        yield f"As for [`{owner}`](#{owner.lower()}): {', '.join(labels)}."
    if fields := getattr(kind, "_fields", None):
        yield "Fields: " + ", ".join(f"`{field}`" for field in fields) + "."


def signature(function):
    """Annotations are left out: they are long, and print differently in each Python."""
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def markdown(value):
    """Turn a docstring's sections, such as Args, into lists."""
    text = inspect.cleandoc(value.__doc__ or "")
    return re.sub(r"^(\w+):\n((?: {4}.*\n?)+)", as_list, text, flags=re.MULTILINE).strip()


def as_list(match):
    items = re.sub(r"^ {4}(\S.*?): ", r"- `\1`: ", match[2], flags=re.MULTILINE)
    return f"{match[1]}:\n\n" + re.sub(r"\n {8}", "\n  ", items)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
