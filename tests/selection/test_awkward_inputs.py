"""Inputs that are valid but break naive arithmetic."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from regressions import UNIFORM, assert_within_errors, brute_force, simulate

import bmxjax as bmx
from bmxjax import slabs

X, Y = simulate(n=100, p=4)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
PLAIN = brute_force(X, Y, slabs.GPrior())
METHODS = pytest.mark.parametrize("method", ["enumerate", "gibbs"])


def select(*arguments, **options):
    return bmx.select(*arguments, **{"slab": slabs.GPrior(), "model_prior": UNIFORM} | options)


@pytest.mark.parametrize(
    ("scale", "shift", "y_scale", "y_shift"),
    [(1e-6, 0, 1, 0), (1e9, 0, 1, 0), (1, 0, 1e-8, 0), (1, 1e8, 1, 0), (1, 0, 1, 1e8)],
)
def test_units_and_origins_change_nothing(scale, shift, y_scale, y_shift):
    units = np.array([scale, 1, 1, 1])
    selection = select(X * units + [shift, 0, 0, 0], Y * y_scale + y_shift)
    assert_allclose(selection.inclusion_probabilities, PLAIN.inclusion, atol=1e-7)
    assert_allclose(selection.coefficients["mean"] * units / y_scale, PLAIN.mean, atol=1e-7)


@METHODS
@pytest.mark.slow_after(1)
def test_copies_share_their_mass_and_never_meet(method):
    selection = select(np.column_stack([X, X[:, 0]]), Y, method=method)
    half = PLAIN.inclusion[0] / (1 + PLAIN.inclusion[0])
    expected = brute_force(np.column_stack([X, X[:, 0]]), Y, slabs.GPrior()).inclusion
    assert expected[[0, 4]] == pytest.approx(half)
    assert_within_errors(selection, expected, slack=1e-9)
    assert not (selection.draws["beta"][..., [0, 4]] != 0).all(axis=-1).any()


@METHODS
@pytest.mark.slow_after(1)
def test_an_exact_fit(method):
    selection = select(X, X[:, 0] + X[:, 1], method=method)
    spare = 1 / (1 + 101**0.5)
    assert_within_errors(selection, [1, 1, spare, spare], slack=1e-9)
    default = bmx.select(X, X[:, 0] + X[:, 1], method=method)
    assert_allclose(default.inclusion_probabilities, [1, 1, 0, 0], atol=1e-8)
    assert_allclose(default.coefficients["mean"], [1, 1, 0, 0], atol=1e-8)


@METHODS
@pytest.mark.slow_after(1)
def test_a_nearly_exact_fit(method):
    X, noise = simulate(n=200, p=12, effects=(0, 0, 0, 0.5))
    y = X[:, 0] - X[:, 1] + 1e-9 * noise
    selection = select(X, y, slab=slabs.EmpiricalBayes(), method=method)
    answer = brute_force(X, y, slabs.EmpiricalBayes(), lambda z: 0 if z[:2].all() else -np.inf)
    assert_within_errors(selection, answer.inclusion, slack=1e-6)
    # The errors are those of fitting the noise, scaled, and at so large a g nothing is shrunk.
    mean, second = np.zeros((2, 12))
    for z, probability in zip(answer.models, answer.probabilities):
        if probability > 1e-6:
            fit = brute_force(
                X[:, z], noise, slabs.GPrior(1e18), lambda z: 0 if z.all() else -np.inf
            )
            mean[z] += probability * fit.mean
            second[z] += probability * (fit.mean**2 + np.diag(fit.covariance))
    assert_allclose(
        selection.coefficients["sd"][:2], 1e-9 * (second - mean**2)[:2] ** 0.5, rtol=0.03
    )


def test_a_huge_bayes_factor_does_not_overflow():
    X, y = simulate(n=1000, p=4, effects=(30, 20, 0.2))
    selection = select(X, y, slab=slabs.HyperG())
    answer = brute_force(X, y, slabs.HyperG())
    assert_allclose(selection.inclusion_probabilities, answer.inclusion, atol=1e-9)


def test_coefficients_given_the_median_model_are_shrunk():
    given = select(X, Y, slab=slabs.GPrior(1)).given("median")
    inside = given.inclusion_probabilities.to_numpy() == 1
    fit = np.linalg.lstsq(np.column_stack([X[:, inside], np.ones(100)]), Y)[0][:-1]
    assert 0 < inside.sum() < 4
    assert_allclose(given.coefficients["mean"][inside], fit / 2)


def test_draws_of_correlated_coefficients_have_their_covariance():
    X, y = simulate(n=200, p=4, correlation=0.95, effects=(2, 2))
    draws = select(X, y, draws=1000).draws["beta"].reshape(-1, 4)
    answer = brute_force(X, y, slabs.GPrior())
    assert answer.covariance[0, 1] < -0.02
    assert_allclose(np.cov(draws.T), answer.covariance, atol=0.003)
    assert_allclose(np.mean(draws != 0, axis=0), answer.inclusion, atol=0.001)


@METHODS
@pytest.mark.parametrize(
    ("n", "p", "effects"),
    [(7, 10, (3,)), (30, 1, (0.4,)), (50, 4, (3, 3, 3, 3))],
    ids=["wide", "one-column", "full-model"],
)
@pytest.mark.slow
def test_extreme_shapes_fit_and_predict(method, n, p, effects):
    X, y = simulate(n, p, effects=effects)
    selection, answer = select(X, y, method=method), brute_force(X, y, slabs.GPrior())
    assert_within_errors(selection, answer.inclusion, slack=1e-9)
    assert_allclose(selection.predict(X[:2]).sd ** 2, answer.predict(X[:2])[1], rtol=0.05)


def test_weights_give_the_weighted_fit():
    weights = np.random.default_rng(1).exponential(30, 100)
    selection, answer = (
        select(X, Y, weights=weights),
        brute_force(X, Y, slabs.GPrior(), weights=weights),
    )
    assert_allclose(selection.inclusion_probabilities, answer.inclusion)
    assert selection.top_models(16)["r_squared"].between(0, 1).all()
    variance = answer.predict(X[:2])[1] + answer.noise / np.array([1, 4])
    assert_allclose(selection.predict(X[:2], kind="observed", weights=[1, 4]).sd ** 2, variance)
    padded = select(np.vstack([X, X + 9]), np.tile(Y, 2), weights=np.append(weights, 0 * weights))
    assert_allclose(padded.coefficients, selection.coefficients)


@pytest.mark.parametrize(
    "call",
    [
        lambda: select(FRAME, "y"),
        lambda: select(FRAME[list("abcd")], FRAME[["y"]]),
        lambda: select(FRAME.astype(object), "y"),
        lambda: select(FRAME.astype("Float64"), "y"),
        lambda: select(pl.DataFrame(FRAME.to_dict("list")), "y"),
        lambda: select(FRAME.to_dict("list"), "y"),
        lambda: select(FRAME.to_records(index=False), "y"),
        lambda: select(X.tolist(), list(Y)),
        lambda: select(np.asfortranarray(X), Y[:, None]),
        lambda: select(X, Y + X[:, 2], offset=X[:, 2]),
        lambda: select("y ~ .", data=FRAME.set_axis([7] * 100)),
        lambda: select("y ~ .", data=FRAME.assign(w=2), weights="w"),
        lambda: select(
            "np.log(e) ~ `a a` + b + c + I(d)",
            data=FRAME.assign(**{"a a": X[:, 0], "e": np.exp(Y)}),
        ),
        lambda: select(bmx.SufficientStatistics(n=100, mean=FRAME.mean(), covariance=FRAME.cov())),
        lambda: select(
            bmx.SufficientStatistics(
                n=100, mean=FRAME.mean(), covariance=FRAME[list("yabcd")].cov()
            ),
            "y",
        ),
    ],
)
def test_every_form_of_the_same_data_gives_the_same_fit(call):
    selection = call()
    assert_allclose(selection.inclusion_probabilities, PLAIN.inclusion)
    assert_allclose(selection.coefficients["mean"], PLAIN.mean)
    assert selection.intercept == pytest.approx(Y.mean() - X.mean(axis=0) @ PLAIN.mean)


def test_a_factor_is_the_same_in_a_frame_and_a_formula():
    frame = FRAME.assign(e=pd.Categorical(np.arange(100) % 3, categories=[0, 1, 2, 5]))
    plain, formula = (
        select(frame, "y"),
        select("y ~ a + b + c + d + C(e)", data=frame.astype({"e": int})),
    )
    assert list(plain.coefficients.index[-2:]) == ["e[T.1]", "e[T.2]"]
    assert_allclose(plain.coefficients, formula.coefficients)
    assert_allclose(
        plain.predict(frame[4:5]).sd, formula.predict(frame[4:5].astype({"e": float})).sd
    )


def test_many_rows_of_nearly_dependent_columns():
    x = np.linspace(10, 11, 40_000)
    X = np.column_stack([x, x**2, x**3 - 30 * x**2])
    y = 0.2 * (x - 10.5) ** 2 + np.random.default_rng(0).normal(size=len(x))
    assert_allclose(
        select(X, y).inclusion_probabilities, brute_force(X, y, slabs.GPrior()).inclusion, atol=1e-6
    )


@pytest.mark.parametrize(
    "names",
    [[1, 2, 3, 4], [3, 0, 1, 2], [2020, 2021, 2022, 2023], [("a", 1), 0.5, "c", 0]],
    ids=str,
)
def test_a_terms_name_comes_before_a_position(names):
    frame = pd.DataFrame(X, columns=pd.Index(names, tupleize_cols=False))
    forced = select(frame, Y, always=names[:1])
    by_index = select(X, Y, always=[0]).inclusion_probabilities
    assert_allclose(forced.inclusion_probabilities, by_index)
    options = {"slab": slabs.GPrior(), "model_prior": UNIFORM, "always": names[:1]}
    assert_allclose(bmx.inclusion_probabilities(frame, Y, **options), by_index)

    slopes = np.linalg.lstsq(np.c_[X[:, :2], np.ones(100)], Y)[0][:2]
    given = select(frame, Y).given(names[:2])
    assert_allclose(given.coefficients["mean"], [*slopes * 100 / 101, 0, 0])
    with pytest.raises(ValueError, match="no term named True"):
        select(frame, Y, always=[True, False, False, False])
