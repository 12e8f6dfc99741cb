"""Draws and observations in ArviZ's layout."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

if TYPE_CHECKING:
    import xarray as xr

# Past 64 MiB, the pointwise log likelihood is left out unless it is asked for.
_MAX_LOG_LIKELIHOODS = 2**23


class Export(NamedTuple):
    """`labels` names the elements of a vector in `draws`, and `models` those of `model_index`."""

    draws: Mapping[str, Float[np.ndarray, "chain draw *shape"]]
    y: Float[Any, " n *shape"] | None = None
    log_likelihood: Float[np.ndarray, "chain draw n"] | None = None
    model_index: Int[np.ndarray, "chain draw"] | None = None
    models: Sequence[str] = ()
    labels: Mapping[str, Sequence[Any]] = {}

    def groups(self) -> "dict[str, xr.Dataset]":
        import xarray as xr  # Slow to import.

        groups, sample = {}, ("chain", "draw")
        if self.model_index is not None:
            groups["sample_stats"] = xr.Dataset({"model_index": (sample, self.model_index)})
            groups["constant_data"] = xr.Dataset(coords={"model": _texts(self.models)})
        if self.draws:
            groups["posterior"] = self._posterior()
        elif self.model_index is not None:
            groups["posterior"] = groups["sample_stats"]
        if self.y is not None:
            rows = ("observation", "output")[: np.ndim(self.y)]
            groups["observed_data"] = xr.Dataset({"y": (rows, np.array(self.y))})
        if self.log_likelihood is not None:
            values = (*sample, "observation"), self.log_likelihood
            groups["log_likelihood"] = xr.Dataset({"y": values})
        return {
            name: group.assign_coords(
                {dim: np.arange(n) for dim, n in group.sizes.items() if dim not in group.coords}
            ).assign_attrs(inference_library="bmxjax")
            for name, group in groups.items()
        }

    def to_arviz(self) -> "xr.DataTree":
        import xarray as xr

        return xr.DataTree.from_dict(self.groups())

    def _posterior(self) -> "xr.Dataset":
        import xarray as xr

        taken, variables, coordinates = {"chain", "draw"}, {}, {}
        # Names that need no change choose first, so that none of them is displaced.
        order = sorted(self.draws, key=lambda name: name in taken or _legal(name) != name)
        legal = {name: _unused(_legal(name), taken) for name in order}
        for name, values in self.draws.items():
            dims = [_unused(f"{legal[name]}_dim_{axis}", taken) for axis in range(values.ndim - 2)]
            variables[legal[name]] = ("chain", "draw", *dims), np.array(values)
            if name in self.labels:
                coordinates[dims[0]] = _texts(self.labels[name])
        return xr.Dataset(variables, coordinates)


def wants_log_likelihood(asked: bool | None, size: int | None) -> bool:
    """Return whether to export it. `size` is None where it cannot be computed."""
    return size is not None and size <= _MAX_LOG_LIKELIHOODS if asked is None else asked


def _legal(name: str) -> str:
    """netCDF reads a slash or a lone dot as a path, so a look-alike stands in."""
    text = _printable(name).replace("/", "\N{DIVISION SLASH}")
    return text if text.strip(".") else f"_{text}"


def _printable(name: Any) -> str:
    return "".join(letter if letter.isprintable() else "_" for letter in str(name))


def _texts(names: Sequence[Any]) -> list[str]:
    taken: set[str] = set()
    return [_unused(_printable(name), taken) for name in names]


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
