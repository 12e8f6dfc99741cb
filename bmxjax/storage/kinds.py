"""The kinds of result that have a record."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bmxjax.comparison.stacking import Stack
from bmxjax.inference.optimize import Optimum
from bmxjax.results.batch import PosteriorBatch
from bmxjax.results.posterior import Posterior
from bmxjax.selection.results.selection import Selection
from bmxjax.selection.results.selections import Selections
from bmxjax.storage.encoding import Record
from bmxjax.storage.records import batches, optima, posteriors, responses, selections, stacks


class Kind(NamedTuple):
    """How one kind of result is stored.

    Attributes:
        result: Its class. If that has `_export`, the file gets ArviZ's groups too.
        pack: From a result to its record.
        unpack: From the record and `model=`, or None, to the result. The record then also has
            the exported "log_likelihood", or None.
    """

    result: type
    pack: Callable[[Any], Record]
    unpack: Callable[[Record, Any], Any]


# The keys are written into files, and so must never change.
KINDS = {
    "Posterior": Kind(Posterior, posteriors.pack, posteriors.unpack),
    "PosteriorBatch": Kind(PosteriorBatch, batches.pack, batches.unpack),
    "Selection": Kind(Selection, selections.pack, selections.unpack),
    "Selections": Kind(Selections, responses.pack, responses.unpack),
    "Stack": Kind(Stack, stacks.pack, stacks.unpack),
    "Optimum": Kind(Optimum, optima.pack, optima.unpack),
}
