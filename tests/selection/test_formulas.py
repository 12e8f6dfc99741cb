"""New rows are coded as the fitted ones were, or refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from regressions import brute_force, simulate

import bmxjax as bmx
from bmxjax import slabs

X, Y = simulate(n=60, p=2)
K = np.arange(60) % 3 + 1
FRAME = pd.DataFrame(X, columns=list("ab")).assign(
    k=K, f=list("uvw") * 20, h=list("pq") * 30, y=Y + (K == 2)
)


def select(*arguments, **options):
    return bmx.select(*arguments, slab=slabs.GPrior(), **options)


@pytest.mark.parametrize("new", ["category", int, float, object, "Int8"])
@pytest.mark.parametrize(("term", "fitted"), [("k", "category"), ("C(k)", int), ("C(k)", "Int64")])
def test_a_factor_of_numbers_is_one_whatever_its_new_dtype(term, fitted, new):
    columns = np.column_stack([X[:, 0], K == 2, K == 3])
    answer = brute_force(columns, FRAME["y"].to_numpy(), slabs.GPrior(), groups=[0, 1, 1])
    selection = select(
        f"y ~ a + {term}", data=FRAME.astype({"k": fitted}), model_prior=bmx.model_priors.Uniform()
    )
    assert_allclose(selection.predict(FRAME.astype({"k": new})).mean, answer.predict(columns)[0])


def test_nullable_columns_and_single_rows():
    formula = "I(2 * y) ~ a * f + h + center(b)"
    plain, nullable = (select(formula, data=each) for each in (FRAME, FRAME.convert_dtypes()))
    assert_allclose(nullable.coefficients, plain.coefficients)
    assert_allclose(nullable.predict(FRAME.iloc[4]).mean, plain.predict(FRAME).mean[4])


@pytest.mark.parametrize("term", ["I(a - a.mean())", "I(a / np.std(a))", "C(a > a.median())"])
def test_a_term_that_reads_other_rows_cannot_predict(term):
    with pytest.raises(ValueError, match="depends on rows other than its own"):
        select(f"y ~ {term} + b", data=FRAME).predict(FRAME[:5])


@pytest.mark.filterwarnings("default")
def test_a_computed_level_must_be_known():
    with pytest.raises(ValueError, match=r"levels of a C.* lack .*8"):
        select("y ~ C(k + 1)", data=FRAME).predict({"k": [1, 7]})
    with pytest.raises(ValueError, match=r"levels of a C.* lack .*w"):
        select("y ~ C(f, levels=['u', 'v'])", data=FRAME)


def test_a_computed_response_may_not_hide_a_missing_value():
    with pytest.raises(ValueError, match=r"'y' is missing .* at row 3"):
        select("I(y > 0) ~ a", data=FRAME.assign(y=FRAME["y"].drop(3)))


@pytest.mark.parametrize(
    ("formula", "kept", "message"),
    [
        ("y ~ cr(a, df=4)", K > 0, r"No model can hold 'cr\(a"),
        ("y ~ a + f", K > 1, "No model can hold 'f'"),
        ("y ~ f * h", np.arange(60) % 6 != 0, "No model can hold 'f:h'"),
        ("y ~ f * h", np.arange(60) % 6 != 5, "No row with any weight has its levels"),
    ],
)
def test_a_term_that_could_never_enter_is_refused(formula, kept, message):
    with pytest.raises(ValueError, match=message):
        select(formula, data=FRAME, weights=kept)


def test_polars_categories_keep_their_meaning():
    table = pl.DataFrame(FRAME[["f", "k", "y"]].to_dict("list"))
    typed = table.cast({"f": pl.Enum(list("wvu")), "k": pl.String}).cast({"k": pl.Categorical})
    assert list(select(typed, "y").coefficients.index) == ["f[T.v]", "f[T.u]", "k[T.2]", "k[T.3]"]
    with pytest.raises(ValueError, match="also a column of X"):
        select(table, table["y"])
    outcome = pl.Series(np.where(Y > 0, "ill", "well"), dtype=pl.Enum(["well", "ill"]))
    fit = bmx.select(X, outcome, family="bernoulli", slab=slabs.BIC())
    assert fit.coefficients["mean"].iloc[0] > 0


def test_a_series_is_matched_by_name():
    with pytest.raises(ValueError, match="no column named 'a'"):
        select(FRAME["a"], Y).predict(FRAME[["b"]])
