"""A quadratic approximation to a regression's log posterior, which guides the chains' proposals."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from bmxjax.selection.design.matrix import Design
from bmxjax.selection.families import INTERCEPT_SD, Family, Observations
from bmxjax.selection.gibbs import joint_sweep
from bmxjax.selection.gibbs.screening import Quadratic
from bmxjax.selection.gibbs.slab_density import SlabDensity

_NEWTON_STEPS, _HALVINGS = 100, 60


class QuadraticApproximation:
    """The log likelihood expanded at `centre`, whose last entry is the intercept."""

    def __init__(
        self, design: Design, family: Family, rows: Observations, slab: SlabDensity
    ) -> None:
        self._design, self._family = design, family
        summary = family.summary(rows, design.n, design.floor)
        self._rows, self._summary = jax.device_put((rows, summary))
        self.set_slab(slab)
        self.expand(np.zeros(design.p + 1))

    def set_slab(self, slab: SlabDensity) -> None:
        self._slab, self._shape = jax.device_put(slab), slab.shape

    def expand(
        self, centre: Float[np.ndarray, " p+1"], log_dispersion: float | None = None
    ) -> float:
        """Move to `centre`, by default with its best dispersion. Return the log likelihood."""
        family, (columns,) = self._family, np.nonzero(centre[:-1])
        linear = centre[columns] @ self._design.root[columns] + family.constant * centre[-1]
        if log_dispersion is None:
            log_dispersion = _best_dispersion(family, self._rows, self._summary, linear)
        self.centre, self.log_dispersion = centre, float(log_dispersion)
        value, precision, self._curvature, self._pull = _expansion(
            family, self._rows, linear, self.log_dispersion
        )
        self._precision = float(precision)
        return float(value)

    def fit(self, columns: Int[np.ndarray, " k"]) -> None:
        """Move to a model's mode under the slab's normal approximation, by damped Newton steps."""
        indices, shape, root = np.append(columns, -1), self._shape.take(columns), self._design.root
        matrix = np.vstack([root[columns], np.full(root.shape[1], self._family.constant)])
        ridge, middle = np.append(shape.spread, INTERCEPT_SD) ** -2.0, np.append(shape.centre, 0)

        def height(values: np.ndarray, log_dispersion: float | None = None) -> float:
            centre = np.zeros_like(self.centre)
            centre[indices] = values
            return self.expand(centre, log_dispersion) - ridge @ (values - middle) ** 2 / 2

        values = self.centre[indices]
        for _ in range(_NEWTON_STEPS):
            current, (curvature, pull) = height(values), self._rows_part()
            hessian = (matrix * curvature) @ matrix.T
            hessian += np.diag(ridge + 1e-12 * np.diag(hessian))
            gradient = matrix @ (pull - curvature * (values @ matrix)) - ridge * (values - middle)
            step = np.linalg.solve(hessian, gradient)
            if step @ gradient < 0.01:
                break
            for _ in range(_HALVINGS):
                if height(values + step, self.log_dispersion) >= current:
                    break
                step /= 2
            values = values + step

    def target(self, size_weights: np.ndarray, most_columns: float) -> joint_sweep.Target:
        data = self._design.device_root, self._rows, self._summary, self._slab
        return joint_sweep.Target(
            *data, self._curvature, self._pull, size_weights, most_columns, self._family
        )

    def _rows_part(self) -> Float[np.ndarray, "2 rows"]:
        return self._precision * np.array([self._curvature, self._pull], float)

    def quadratic(self) -> Quadratic:
        """Return the approximation for all columns, with the intercept swept in."""
        root, shape, constant = self._design.root[:-1], self._shape, self._family.constant
        curvature, pull = self._rows_part()
        ridge, norm = shape.spread**-2.0, np.sqrt(constant * curvature.sum() + INTERCEPT_SD**-2)
        along, products = np.array([constant * curvature / norm, pull]) @ root.T
        diagonal = np.einsum("jr,jr,r->j", root, root, curvature) - along**2
        ridge = np.maximum(ridge, 1e-9 * diagonal)

        def rows(columns: np.ndarray) -> np.ndarray:
            block = (root[columns] * curvature) @ root.T - np.outer(along[columns], along)
            block[range(len(columns)), columns] += ridge[columns]
            return block

        def blocks(sets: np.ndarray) -> np.ndarray:
            chosen, swept = root[sets], along[sets, None] * along[sets][:, None]
            ridges = ridge[sets, None] * np.eye(sets.shape[1])
            return (chosen * curvature) @ chosen.mT - swept + ridges

        return Quadratic(
            rows,
            blocks,
            diagonal + ridge,
            products - along * constant * pull.sum() / norm + ridge * shape.centre,
            0.0,
            lambda _, residuals: -residuals / 2,
            (np.log(ridge) - ridge * shape.centre**2) / 2,
        )


@partial(jax.jit, static_argnums=0)
def _best_dispersion(family: Family, rows: Observations, summary: Any, linear: Array) -> Array:
    return family.best_dispersion(rows, summary, linear)


@partial(jax.jit, static_argnums=0)
def _expansion(
    family: Family, rows: Observations, linear: Float[Array, " rows"], log_dispersion: Any
) -> tuple[Any, ...]:
    """Return the log likelihood, the family's precision, and the curvature and pull of each row."""
    value, slope, curvature = family.derivatives(rows, linear, log_dispersion)
    precision = family.precision(log_dispersion)
    return value, precision, curvature / precision, (slope + curvature * linear) / precision
