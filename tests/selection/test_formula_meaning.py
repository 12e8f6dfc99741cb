"""A formula or a design means what it appears to mean, or is refused with a working remedy."""

import tracemalloc

import astropy.units as u
import numpy as np
import pandas as pd
import pytest
from astropy.table import QTable
from numpy.testing import assert_allclose

import bmxjax as bmx

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(120, 3)), columns=["x", "z", "before"])
FRAME["y"] = FRAME["before"] + FRAME["x"] + RNG.normal(0, 0.1, 120)


@pytest.mark.parametrize(
    ("formula", "remedy", "corrected"),
    [
        ("y - before ~ x + z", "I(y - before)", "I(y - before) ~ x + z"),
        ("y^2 ~ x + z", "I(y**2)", "I(y**2) ~ x + z"),
        ("-y ~ x + z", "I(-y)", "I(-y) ~ x + z"),
        ("y:before ~ x + z", "I(y * before)", "I(y * before) ~ x + z"),
        ("y ~ x + x^2", "I(x ** 2)", "y ~ x + I(x ** 2)"),
        ("y ~ x + z * z", "I(z ** 2)", "y ~ x + I(z ** 2)"),
        ("y ~ x:z:x", "I(x ** 2)", "y ~ z + I(x ** 2):z"),
        ("y ~ x * z * x", "I(x ** 2)", "y ~ z + I(x ** 2):z"),
        ("y ~ x + I(z^2)", "write **", "y ~ x + I(z**2)"),
        ("y ~ z + x - before", "inside I(...)", "y ~ z + I(x - before)"),
        ("y ~ z + (-x)", "not there", "y ~ z + I(-x)"),
        ("y ~ z + x / before", "I(x / before)", "y ~ z + I(x / before)"),
        ("y ~ z + I((x > 0) + (z > 0))", "1 * (x > 0)", "y ~ z + I(1 * (x > 0) + (z > 0))"),
        ("y ~ . - befor", "not there", "y ~ . - before"),
        ("y ~ z + exp10(x)", "I(10 ** (x))", "y ~ z + I(10 ** (x))"),
    ],
)
def test_a_misleading_formula_is_rejected(formula, remedy, corrected):
    with pytest.raises(ValueError, match="formula") as error:
        bmx.select(formula, data=FRAME)
    assert remedy in str(error.value)
    assert len(bmx.select(corrected, data=FRAME).coefficients) == 2


@pytest.mark.parametrize(
    "formula", ["I(y - before) ~ x", "y ~ I(x + 1 - before)", "y ~ I(x > before)"]
)
def test_sums_of_columns_need_equal_units(formula):
    units = dict.fromkeys(FRAME, u.m)
    actual = bmx.select(formula, data=QTable(dict(FRAME), units=units))
    assert actual.log_evidence == bmx.select(formula, data=FRAME).log_evidence
    with pytest.raises(ValueError, match="column 'before' has the unit 'cm'"):
        bmx.select(formula, data=QTable(dict(FRAME), units=units | {"before": u.cm}))


def test_operators_on_several_terms_keep_their_meaning():
    selection = bmx.select("(y) ~ (x + z + before)^2 - before:z", data=FRAME)
    assert set(selection.coefficients.index) == {"x", "z", "before", "x:z", "x:before"}


@pytest.mark.parametrize(
    "names",
    [("a b", "a-b"), ("1", "0"), ("g", "class"), ("Intercept", "\u00b5g"), ("center", "max(T)")],
)
@pytest.mark.slow_after(2)
def test_unusual_column_names_give_the_same_fit(names, tmp_path):
    frame = FRAME.assign(before=100 + 50 * FRAME["before"])
    renamed = frame.rename(columns=dict(zip(["x", "before"], names)))
    for template in "y ~ log(`{}` + 9) + scale(`{}`) + z", "y ~ scale(`{}`) + scale(`{}`)", "y ~ .":
        expected = bmx.select(template.format("x", "before"), data=frame)
        actual = bmx.select(template.format(*names), data=renamed)
        assert_allclose(actual.coefficients, expected.coefficients, atol=1e-12)
        assert any(names[0] in name for name in actual.coefficients.index)
        bmx.save(actual, tmp_path / "selection.nc")
        for each in actual, bmx.load(tmp_path / "selection.nc"):
            assert_allclose(each.predict(renamed[:3]).mean, expected.predict(frame[:3]).mean)


@pytest.mark.parametrize(
    "term",
    [
        "np.minimum(z, z.quantile(.99))",
        "I(z == z.max())",
        "I(z.rank())",
        "np.clip(z, z.mean() - 4 * np.std(z), z.mean() + 4 * np.std(z))",
    ],
)
def test_a_term_that_reads_other_rows_cannot_predict(term):
    selection = bmx.select(f"y ~ x + {term}", data=FRAME)
    with pytest.raises(ValueError, match="depends on rows other than its own"):
        selection.predict({"x": [0.0], "z": [100.0]})


@pytest.mark.parametrize(
    "term",
    [
        "bs(z, knots=np.quantile(z, [0.3, 0.6]), lower_bound=z.min(), upper_bound=z.max())",
        "C(1 * (z > 0), contr.sum())",
        "I(np.max([z, before], 0) * max(1, 2))",
        "I(center(z) ** 2)",
    ],
)
def test_a_term_of_one_row_can_predict(term):
    frame = FRAME.assign(center=1.0, w=2.0)
    selection = bmx.select(f"y ~ . - w - center - z + {term}", data=frame, weights="w")
    assert_allclose(selection.predict(frame[:2]).mean, selection.predict(frame).mean[:2])


def test_an_interaction_with_an_empty_cell_is_rejected():
    frame = FRAME.assign(g=list("uuv") * 40, h=list("pqq") * 40)
    with pytest.raises(ValueError, match="No model can hold 'g:h'"):
        bmx.select("y ~ g * h", data=frame)


@pytest.mark.parametrize(("origin", "span"), [(2_460_000, 10), (2_460_000, 100), (1.7e9, 86_400)])
def test_powers_that_rounding_has_erased_are_rejected(origin, span):
    frame = FRAME.assign(t=origin + np.random.default_rng(0).uniform(0, span, 120))
    with pytest.raises(ValueError, match="so nearly dependent"):
        bmx.select("y ~ t + I(t**2) + I(t**3)", data=frame)


def test_each_of_many_responses_is_checked_for_a_lost_residual():
    X = np.column_stack([FRAME["x"], FRAME["x"] + 1e-7 * FRAME["z"]])
    with pytest.warns(bmx.ConvergenceWarning, match="so nearly dependent"):
        many = bmx.select(X, FRAME[["y", "z"]])
    assert list(many.problems) == ["z"]


@pytest.mark.parametrize("seed", range(5))
def test_rounded_combinations_are_accepted(seed):
    rng = np.random.default_rng(seed)
    bid = 100 + rng.normal(size=200)
    prices = np.column_stack([bid, bid + rng.uniform(0, 0.02, 200)])
    prices = np.column_stack([prices, prices.mean(axis=1)]).astype(np.float32)
    shares = rng.dirichlet(np.ones(3), 200)
    for X, y in (prices, rng.normal(size=200)), (shares.round(6), shares @ [2, 1, 0]):
        assert bmx.select(X, y).model_sizes.get(3, 0) == 0
    dummies = np.eye(4)[rng.integers(4, size=500)]
    frame = pd.DataFrame(np.column_stack([dummies, dummies @ np.arange(4) + rng.normal(size=500)]))
    statistics = bmx.SufficientStatistics(
        n=500, mean=frame.mean(), covariance=frame.cov().astype("f4")
    )
    actual, expected = bmx.select(statistics), bmx.select(dummies, frame[4])
    assert_allclose(actual.inclusion_probabilities, expected.inclusion_probabilities, atol=1e-4)


def simulate_years(coefficients, n=72):
    year = np.linspace(2015, 2020, n)
    y = np.polyval(coefficients, (year - year.mean()) / year.std()) + RNG.normal(0, 0.1, n)
    return pd.DataFrame({"year": year, "y": y})


@pytest.mark.parametrize("coefficients", [[1, 0, -1, 0], [1, 1, 0]], ids=["cubic", "quadratic"])
def test_powers_of_calendar_years_are_not_taken_for_dependent(coefficients):
    frame = simulate_years(coefficients)
    powers = frame[["year"]].assign(square=frame["year"] ** 2, cube=frame["year"] ** 3)
    wide = powers.join(pd.DataFrame(RNG.normal(size=(72, 300))))
    for call, X in (bmx.select, powers), (bmx.select, wide), (bmx.inclusion_probabilities, powers):
        with pytest.raises(ValueError, match="'year', 'square', 'cube' are so nearly dependent"):
            call(X, frame["y"])
    selection = bmx.select("y ~ year + I(center(year) ** 2) + I(center(year) ** 3)", data=frame)
    assert selection.predict(frame).score(frame["y"]).rmse < 0.12


def test_a_rounded_sum_still_counts_as_dependent():
    total = FRAME["x"] + FRAME["before"]
    exact, rounded = (bmx.select(FRAME.assign(total=t), "y") for t in (total, total.round(6)))
    assert_allclose(rounded.inclusion_probabilities, exact.inclusion_probabilities, atol=1e-3)


def build_statistics(z):
    correlation = np.eye(len(z) + 1)
    correlation[0, 1] = correlation[1, 0] = 1
    correlation[-1, :-1] = correlation[:-1, -1] = z / np.sqrt(np.square(z) + 9998)
    return bmx.SufficientStatistics(n=10_000, mean=np.zeros(len(z) + 1), covariance=correlation)


def test_twins_must_have_the_same_covariance_with_the_response():
    with pytest.raises(ValueError, match="'x0', 'x1' are linearly dependent, but their"):
        bmx.select(build_statistics([-5.31, -5.308, 0.2, 0.9]))
    inclusion = bmx.select(build_statistics([-5.31, -5.31, 0.2, 0.9])).inclusion_probabilities
    assert_allclose(inclusion, [0.5, 0.5, 0, 0], atol=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_statistics_in_float32_match_the_rows(seed):
    frame = FRAME.assign(total=FRAME["x"] + np.random.default_rng(seed).normal() * FRAME["z"])
    covariance = frame.cov().astype(np.float32)
    statistics = bmx.SufficientStatistics(n=120, mean=frame.mean()[::-1], covariance=covariance)
    actual, expected = (bmx.select(each, "y") for each in (statistics, frame))
    assert_allclose(actual.inclusion_probabilities, expected.inclusion_probabilities, atol=0.02)


@pytest.mark.slow
def test_draws_of_a_wide_factor_take_memory_linear_in_its_width():
    group = np.arange(2000) % 100
    frame = pd.DataFrame({"group": pd.Categorical(group), "a": RNG.normal(size=2000)})
    selection = bmx.select(frame, RNG.normal(size=100)[group] + RNG.normal(size=2000))
    tracemalloc.start()
    draws, peak_bytes = selection.draws["beta"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50 * draws.nbytes
    assert_allclose(draws.std(axis=(0, 1))[:99], selection.coefficients["sd"][:99], rtol=0.06)
