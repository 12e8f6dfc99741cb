import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from regressions import simulate

import bmxjax as bmx
from bmxjax import model_priors, slabs

X, Y = simulate(n=30, p=3)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(f=list("uvw") * 10, y=Y)
COUNTS = np.arange(30) % 4


def with_entry(values, row, entry):
    return [entry if index == row else value for index, value in enumerate(values)]


@pytest.mark.parametrize("formula", [False, True], ids=["frame", "formula"])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (with_entry(Y, 7, np.nan), "'b' is .*NaN.* at row 7"),
        (with_entry(Y, 7, np.inf), "'b' is inf at row 7"),
        (pd.array(with_entry(COUNTS, 7, None), dtype="Int64"), "'b' is .*NaN.* at row 7"),
        (with_entry(FRAME["f"], 7, None), "'b' is missing .* at row 7"),
        (with_entry(FRAME["f"], 7, " "), "'b' is blank at row 7"),
        (with_entry(FRAME["f"], 7, "U "), "'b' has levels .* case or spaces"),
        (0.1, "'b' is constant: every row has 0.1"),
        ("u", "'b' is constant"),
        ([f"{v:.1f}".replace(".", ",") for v in Y], "'b' holds numbers as text"),
        ([f" {v} " for v in COUNTS], "'b' holds numbers as text"),
        (with_entry(COUNTS, 7, "n/a"), "'b' holds numbers as text.*'n/a' at row 7"),
        (with_entry(map(str, Y), 7, "-"), "'b' holds numbers as text.*'-' at row 7"),
        ([f"1,00{v}.5" for v in COUNTS], "'b' holds numbers as text"),
        ([f"state {i}" for i in range(30)], "'b' has 30 different texts"),
        (pd.date_range("2020-01-01", periods=30), "'b' has dtype datetime"),
    ],
)
def test_a_bad_column_is_named(column, message, formula):
    frame = FRAME.assign(b=column)
    arguments, options = (["y ~ a + b"], {"data": frame}) if formula else ([frame, "y"], {})
    with pytest.raises((ValueError, TypeError), match=message):
        bmx.select(*arguments, **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, Y[:-1]), {}, r"y has shape \(29,\)"),
        ((X, with_entry(Y, 3, np.nan)), {}, "y is NaN at row 3"),
        ((X, 0 * Y), {}, "response is constant"),
        ((X,), {}, "needs y"),
        ((X[:3], Y[:3]), {}, "at least 4"),
        ((X[:, :0], Y), {}, "no predictors"),
        ((FRAME, FRAME["y"]), {}, "also a column of X"),
        ((FRAME[["a"]], FRAME["y"][::-1]), {}, "another order"),
        (({"a": FRAME["a"], "b": FRAME["b"][::-1]}, Y), {}, r"X\['b'\] has .* another order"),
        ((X, Y), {"draws": 10**8}, "select keeps at most .* Lower draws="),
        ((FRAME, "Y"), {}, "no column named 'Y'"),
        ((FRAME[["a", "a", "y"]], "y"), {}, "more than one column named 'a'"),
        (("y ~ a + bb",), {"data": FRAME}, "Did you mean 'b'"),
        (("y ~ a + log(b)",), {"data": FRAME}, r"'log\(b\)' is NaN at row"),
        (("y ~ a - 1",), {"data": FRAME}, "removes the intercept"),
        (("y ~ a + y",), {"data": FRAME}, "among the terms"),
        (("y ~ a + offset(b)",), {"data": FRAME}, "offset="),
        (("y ~ factor(f)",), {"data": FRAME}, r"as C\("),
        (("y ~ log(a.1)",), {"data": FRAME}, "cannot be used"),
        ((FRAME[:0], "y"), {}, "no rows"),
        (("a + b",), {"data": FRAME}, "one response"),
        (("y ~ a",), {}, "needs data="),
        ((X, Y), {"weights": -COUNTS}, "weights is -1.0 at row 1"),
        ((X, Y), {"always": ["x7"]}, "In always: There is no term named 'x7'"),
        ((X[:, [0, 0, 1]], Y), {"always": [0, 1]}, "'x0', 'x1': their columns are linearly"),
        ((X, Y), {"family": "logistic"}, "family is 'logistic'"),
        ((X, Y), {"family": "poisson"}, "must be a count"),
        ((X, COUNTS), {"family": "bernoulli"}, "y is 2.0 at row 2"),
        ((X, ["case", "control"] * 15), {"family": "bernoulli"}, "which outcome is a success"),
        ((X, COUNTS), {"family": "binomial"}, "needs trials="),
        ((X, COUNTS), {"family": "binomial", "trials": 2}, "cannot outnumber"),
        ((X, COUNTS), {"family": "poisson", "trials": 5}, "trials= is for"),
        ((X, COUNTS), {"family": "poisson", "slab": slabs.HyperG()}, "is for family='gaussian'"),
        ((X, COUNTS), {"family": "poisson", "method": "enumerate"}, "Use method='gibbs'"),
        (simulate(n=90, p=60), {"method": "enumerate"}, "too many models"),
        ((X, Y), {"slab": slabs.GPrior}, "slab must be"),
        ((X, Y), {"slab": dist.Normal(np.zeros(2), 1)}, "each of the 3 columns"),
        ((X, Y), {"slab": dist.Poisson(1.0)}, "proper, continuous"),
        ((X, Y), {"model_prior": "uniform"}, "model_prior must be"),
        ((X, Y), {"model_prior": model_priors.Bernoulli(1.2)}, "from 0 to 1"),
        ((X, Y), {"model_prior": model_priors.Bernoulli({"x0": 0.2})}, "lacks 'x1', 'x2'"),
        ((X, Y), {"tolerance": 0}, "tolerance is 0"),
        (
            (bmx.SufficientStatistics(n=9, mean=[0, 0], covariance=[[1, 2], [2, 1]]),),
            {},
            "semi-definite",
        ),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bmx.select(*arguments, **options)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: s.predict(FRAME.drop(columns="b"), offset=0), "no column named 'b'"),
        (lambda s: s.predict(FRAME.assign(f="z"), offset=0), "'z' at row 0, a level that"),
        (lambda s: s.predict(FRAME.assign(a=np.nan), offset=0), "'a' is .*NaN.* at row 0"),
        (lambda s: s.predict(FRAME), "needs offset="),
        (lambda s: s.given(["a:b"]), "without 'a', 'b'"),
        (lambda s: s.given("a"), "list of terms"),
        (lambda s: s.posterior_cdf("f", 0), "no column named 'f'"),
        (lambda s: s.summary(95), "level is 95"),
    ],
)
def test_bad_use_of_a_result(use, message):
    selection = bmx.select("y ~ a * b + f", data=FRAME, offset=X[:, 2])
    with pytest.raises(ValueError, match=message):
        use(selection)


@pytest.mark.parametrize(
    "make",
    [
        lambda: slabs.GPrior("N"),
        lambda: slabs.HyperG(2),
        lambda: slabs.Normal(0),
        lambda: model_priors.Uniform(max_size=1.5),
    ],
)
def test_bad_priors(make):
    with pytest.raises((ValueError, TypeError), match="must be"):
        make()
