"""Many Gaussian responses, each reduced to a few coordinates by one QR of the predictors."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from bmxjax.selection.design.matrix import (
    Design,
    checked_norms,
    is_unusable,
    rounding_floor,
    standardise,
)

if TYPE_CHECKING:
    import pandas as pd

    from bmxjax.selection.design.reading import Setting

_ELEMENT_CHUNK_SIZE = 2**20


@dataclass(frozen=True)
class Projections:
    """A response's `coordinates` are its row of a design's root. Their last is the unexplained.

    `shared` is the design of a response that no predictor explains. `faults` says, by index, why
    a response cannot be used.
    """

    shared: Design
    coordinates: Float[np.ndarray, "responses rows"]
    means: Float[np.ndarray, " responses"]
    norms: Float[np.ndarray, " responses"]
    faults: dict[int, str]

    @classmethod
    def of(cls, setting: "Setting", responses: "pd.DataFrame") -> Projections:
        shared, basis = _factorised(setting)
        size, parts = max(1, _ELEMENT_CHUNK_SIZE // setting.n), []
        faults: dict[int, str] = {}
        for start in range(0, responses.shape[1], size):
            values, found = _read(setting, responses.iloc[:, start : start + size])
            parts.append(_project(values, setting.counted, basis))
            faults |= {start + index: reason for index, reason in found.items()}
        coordinates, means, norms = map(np.concatenate, zip(*parts))
        for index in map(int, np.flatnonzero(is_unusable(norms, means, shared.weight))):
            try:
                checked_norms(norms[[index]], means[[index]], shared.weight, ())
            except ValueError as error:
                faults.setdefault(index, str(error))
            coordinates[index] = means[index] = norms[index] = np.nan
        return cls(shared, coordinates, means, norms, faults)

    @property
    def usable(self) -> Bool[np.ndarray, " responses"]:
        return ~np.isnan(self.norms)

    def floors(self, indices: np.ndarray | int) -> Float[np.ndarray, "*indices"]:
        shared = self.shared
        return rounding_floor(shared.p + 1, shared.weight, self.means[indices], self.norms[indices])

    def design(self, index: int) -> Design:
        shared = self.shared
        return replace(
            shared,
            root=np.vstack([shared.root[:-1], self.coordinates[index]]),
            means=np.append(shared.means[:-1], self.means[index]),
            norms=np.append(shared.norms[:-1], self.norms[index]),
            floor=float(self.floors(index)),
        )


def _factorised(setting: "Setting") -> tuple[Design, Float[np.ndarray, "n rank"]]:
    """Return the shared design, and the orthonormal basis in which its root is written."""
    matrix, terms, _ = setting.predictors
    design = standardise(matrix, np.zeros(len(matrix)), setting.counted, terms.columns, False)
    columns = design.root[:-1]
    if setting.counted is not None:
        columns *= np.sqrt(setting.counted)
    basis, factor = np.linalg.qr(columns.T)
    root = np.pad(factor.T, [(0, 1), (0, 1)])
    root[-1, -1] = 1
    return replace(design, root=root), basis


def _read(
    setting: "Setting", frame: "pd.DataFrame"
) -> tuple[Float[np.ndarray, "responses n"], dict[int, str]]:
    """Return the responses less the offset, with NaN for those that are faulty, and why."""
    values, faults = np.full(frame.shape[::-1], np.nan), {}
    plain = np.array([dtype.kind in "biuf" for dtype in frame.dtypes])
    values[plain] = frame.iloc[:, plain].to_numpy(float, na_value=np.nan).T
    # The few that are not plainly finite numbers are read as a single response would be.
    for index in map(int, np.flatnonzero(~np.isfinite(values).all(axis=1))):
        try:
            values[index, setting.kept] = setting.observations(frame.iloc[:, index]).y
        except (TypeError, ValueError) as error:
            values[index], faults[index] = np.nan, str(error)
    if setting.values.offset is not None:
        values -= setting.values.offset
    return values[:, setting.kept], faults


def _project(
    values: Float[np.ndarray, "responses n"],
    weights: Float[np.ndarray, " n"] | None,
    basis: Float[np.ndarray, "n rank"],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    with np.errstate(all="ignore"):
        # Measured from the first row, a constant response is exactly 0.
        means = values[:, 0] + np.average(values - values[:, :1], axis=1, weights=weights)
        values -= means[:, None]
        if weights is not None:
            values *= np.sqrt(weights)
        norms, inside = np.linalg.norm(values, axis=1), values @ basis
        outside = np.linalg.norm(values - inside @ basis.T, axis=1)
        return np.column_stack([inside, outside]) / norms[:, None], means, norms
