"""Priors on the coefficients of the terms that a regression includes.

In the g-priors, beta ~ N(0, g v (X'X)^-1) on centred columns, where v is the noise variance. They
do not depend on the columns' units, and are for the Gaussian family. Any NumPyro distribution is
a slab too: the prior of each coefficient, in the data's units.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from bmxjax.models.data.validation import array_module, is_traced, require_number

__all__ = ["BIC", "EmpiricalBayes", "GPrior", "HyperG", "HyperGN", "Normal", "Slab", "ZellnerSiow"]


class Slab:
    """A slab for which a Gaussian regression's evidence needs no sampling."""


@dataclass(frozen=True)
class GPrior(Slab):
    """Zellner's g-prior. `g` is a number, or "n" for the information in one observation."""

    g: float | Literal["n"] = "n"

    def __post_init__(self) -> None:
        if not (isinstance(self.g, str) and self.g == "n"):
            require_number('g, unless it is "n",', self.g, above=0)


class MixtureOverG(Slab):
    def log_density(
        self, log_g: Float[np.ndarray, " nodes"], n: int
    ) -> Float[np.ndarray, " nodes"]:
        """Return the log of the prior density of log g."""
        raise NotImplementedError


@dataclass(frozen=True)
class HyperG(MixtureOverG):
    """g has density (a - 2) / 2 (1 + g)^(-a / 2), with a above 2."""

    a: float = 3.0

    def __post_init__(self) -> None:
        require_number("a", self.a, above=2)
        if not is_traced(self.a):
            object.__setattr__(self, "a", float(self.a))  # Tables are cached by the slab.

    def log_density(
        self, log_g: Float[np.ndarray, " nodes"], n: int
    ) -> Float[np.ndarray, " nodes"]:
        return (
            array_module(self.a).log(self.a / 2 - 1) + log_g - self.a / 2 * np.logaddexp(0, log_g)
        )


@dataclass(frozen=True)
class HyperGN(HyperG):
    """g / n has the hyper-g density."""

    def log_density(
        self, log_g: Float[np.ndarray, " nodes"], n: int
    ) -> Float[np.ndarray, " nodes"]:
        return super().log_density(log_g - np.log(n), n)


@dataclass(frozen=True)
class ZellnerSiow(MixtureOverG):
    """g is inverse gamma(1/2, n/2), which makes the coefficients multivariate Cauchy."""

    def log_density(
        self, log_g: Float[np.ndarray, " nodes"], n: int
    ) -> Float[np.ndarray, " nodes"]:
        ratio = np.log(n / 2) - log_g
        return (ratio - np.log(np.pi)) / 2 - np.exp(ratio)


@dataclass(frozen=True)
class EmpiricalBayes(Slab):
    """Each model takes the g that maximises its evidence."""


@dataclass(frozen=True)
class BIC(Slab):
    """Models are weighted by exp(-BIC / 2), and their coefficients are not shrunk."""


@dataclass(frozen=True)
class Normal(Slab):
    """Independent normal coefficients of columns standardised to sd 1.

    Their sd is `scale`. In the Gaussian family it is `scale` times the noise sd.
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        require_number("scale", self.scale, above=0)


def or_default(slab: Any, family: str) -> Any:
    if slab is not None:
        return slab
    return ZellnerSiow() if family == "gaussian" else Normal()
