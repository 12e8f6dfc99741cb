"""The keys of stored format 1.

Each is written `key="attribute"`. A key is in users' files and never changes. To rename an
attribute, change only the text on the right.
"""

from typing import Any

from bmxjax.storage.encoding import Record


class Keys:
    """The stored keys of one class's attributes."""

    def __init__(self, **attributes: str) -> None:
        self.attributes = attributes

    def pack(self, value: Any) -> Record:
        return {key: getattr(value, name) for key, name in self.attributes.items()}

    def unpack(self, record: Record) -> dict[str, Any]:
        """Return the values of `record` by attribute. One that a file lacks keeps its default."""
        return {name: record[key] for key, name in self.attributes.items() if key in record}


METADATA = Keys(
    kind="kind",
    names="names",
    has_rivals="has_candidates",
    probabilities="probabilities",
    shapes="shapes",
)
EVIDENCE = Keys(log="log", error="error")
EXACT_NORMAL = Keys(mean="mean", directions="directions")
DIAGNOSTICS = Keys(mcse="mcse", ess_bulk="ess_bulk", ess_tail="ess_tail", r_hat="r_hat")
OPTIMUM = Keys(params="params", log_density="log_density", converged="converged")

DESIGN = Keys(root="root", n="n", weight="weight", means="means", norms="norms", floor="floor")
TERMS = Keys(names="names", columns="columns", widths="widths", needs="needs")
EXTRAS = Keys(weights="weights", offset="offset", trials="trials")
OBSERVATIONS = Keys(y="y", weights="weights", offset="offset", trials="trials")
SPACE = Keys(always="always", log_odds="log_odds", log_size_weights="log_size_weights")
SETTINGS = Keys(
    chains="chains",
    draws="draws",
    tolerance="tolerance",
    max_sweeps="max_sweeps",
    progress="progress",
)
ESTIMATES = Keys(
    method="method",
    inclusion="inclusion",
    errors="errors",
    sizes="sizes",
    problems="problems",
    log_total="log_total",
)
SAMPLE = Keys(models="models", values="values", intercepts="intercepts", dispersions="dispersions")
POOLED = Keys(mean="mean", shift="shift", noise="noise")
PROJECTIONS = Keys(coordinates="coordinates", means="means", norms="norms", faults="faults")
SUMS = Keys(
    log_total="log_total",
    inclusion="inclusion",
    noise="noise",
    mean="mean",
    covariance="covariance",
    least="least",
)
SELECTIONS = Keys(
    method="_method",
    entropy="_entropy",
    faults="_faults",
    batched="_batched",
    inclusion="_inclusion",
    errors="_errors",
    means="_means",
    sds="_sds",
    intercepts="_intercepts",
    log_evidences="_log_evidences",
)
