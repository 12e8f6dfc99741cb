"""Pickle a result as its record, since traced functions and lazy parts do not pickle."""

import pickle
import warnings
from collections.abc import Callable
from typing import Any, Self

from bmxjax.models.combination import Combination
from bmxjax.models.model import NumPyroModel
from bmxjax.results.batch import PosteriorBatch
from bmxjax.results.posterior import Posterior
from bmxjax.selection.design.formulas import FormulaCoding
from bmxjax.selection.results.selection import Selection
from bmxjax.storage.encoding import Record
from bmxjax.storage.kinds import KINDS


def reduce(result: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return what `copyreg` asks for."""
    name = next(name for name, kind in KINDS.items() if type(result) is kind.result)
    record = KINDS[name].pack(result)
    if isinstance(result, Posterior):
        record["log_likelihood"] = result._loaded_log_likelihood
    return _restore, (name, record, _IfItPickles(_model_of(result)))


class _IfItPickles:
    """Holds what `load` takes as `model=`. A copy keeps it, and a pickle does if it can."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        try:
            pickle.dumps(self.model)
        except Exception:  # What a user's object raises is up to it.
            return _IfItPickles, (None,)
        return _IfItPickles, (self.model,)


def _model_of(result: Any) -> Combination | str | None:
    if isinstance(result, Selection):
        coding = result._regression.table.encode
        # A loaded formula is trusted no further than it was.
        return (
            coding.text
            if isinstance(coding, FormulaCoding)
            else getattr(coding, "vouched", "") or None
        )
    if not isinstance(result, Posterior | PosteriorBatch):
        return None
    if not isinstance(combination := result._combination, Combination):
        return None
    # A NumPyro model that was read holds traced priors, so it goes unread.
    models = [
        NumPyroModel(model.function) if isinstance(model, NumPyroModel) else model
        for model in combination.models
    ]
    return combination.replaced(models, combination.shared)


def _restore(name: str, record: Record, held: _IfItPickles) -> Any:
    try:
        return KINDS[name].unpack(record, held.model)
    except ValueError as error:
        # An error here would lose the draws, and leave a multiprocessing pool waiting for ever.
        warnings.warn(f"This {name} is restored without its models. {error}", stacklevel=2)
        return KINDS[name].unpack(record, None)
