"""Pickle results through `storage`, which lies above their own packages."""

import copyreg
import importlib


def register_pickling[Kind: type](kind: Kind) -> Kind:
    """Storage is imported on first use, since it needs pandas and formulaic."""
    copyreg.pickle(
        kind, lambda result: importlib.import_module("bmxjax.storage.pickles").reduce(result)
    )
    return kind
