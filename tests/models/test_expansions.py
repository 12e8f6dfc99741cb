"""The small-g and large-g expansions of Semposki, Furnstahl and Phillips (2022), fused.

Their sds span dozens of orders of magnitude. The right answer is found in exact rational
arithmetic from the same tabulated means and variances.
"""

from fractions import Fraction
from math import factorial, gamma, sqrt

import numpy as np
import pytest

import bmxjax as bmx

G = np.linspace(1e-6, 1, 100)


def small(order):
    last = order // 2
    terms = [sqrt(2) * gamma(2 * j + 0.5) * (-4) ** j / factorial(j) for j in range(last + 1)]
    size = sum((terms[j] / (factorial(j - 1) * 16**j)) ** 2 for j in range(1, last + 1)) / (
        last + 1
    )
    sd = sqrt(size) * factorial(last) * (4 * G) ** (2 * last + 2)
    return sum(term * G ** (2 * j) for j, term in enumerate(terms)), sd**2


def large(order):
    terms = [gamma(k / 2 + 0.25) * (-0.5) ** k / (2 * factorial(k)) for k in range(order + 1)]
    size = sum((4**k * gamma(k / 2 + 1) * term) ** 2 for k, term in enumerate(terms)) / (order + 1)
    sd = sqrt(size) * G**-0.5 * (4 * G) ** (-order - 1) / gamma((order + 3) / 2)
    return sum(term * G ** (-k - 0.5) for k, term in enumerate(terms)), sd**2


def fused(expansions):
    x, models = {}, {}
    for index, (mean, variance) in enumerate(expansions):
        x |= {f"f{index}": mean, f"v{index}": variance}
        models[str(index)] = bmx.Model.from_columns(f"f{index}", f"v{index}")
    return bmx.Fusion(models).predict({}, x)


@pytest.mark.parametrize(
    ("expansions", "largest_sd"),
    [
        ([small(3), large(3)], 0.43246902090881695),
        ([small(3), small(5), large(7)], 0.14252379924253242),
    ],
)
def test_fusion_of_expansions_is_exact(expansions, largest_sd):
    means, variances = np.vectorize(Fraction)(np.array(expansions).transpose(1, 0, 2))
    variance = 1 / np.sum(1 / variances, axis=0)
    weights = variance / variances
    prediction = fused(expansions)
    np.testing.assert_allclose(
        prediction.mean, np.sum(weights * means, axis=0).astype(float), rtol=1e-10
    )
    np.testing.assert_allclose(prediction.sd, np.sqrt(variance.astype(float)), rtol=1e-10)
    np.testing.assert_allclose(list(prediction.weights.values()), weights.astype(float), rtol=1e-10)
    np.testing.assert_allclose(prediction.sd.max(), largest_sd, rtol=1e-10)
