"""The same numbers give the same answer in any container, and a hole in them is named."""

from functools import cache

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

import bmxjax as bmx

RNG = np.random.default_rng(0)
A, B, Y = RNG.integers(1, 100, (3, 24)).astype(float)
INDEX = RNG.permutation(24) + 5
# A NaN in b would pass unseen through the comparison.
MODEL = bmx.Model(lambda x, p: p["u"] * x["a"] ** 2 / 7 + (x["b"] > 50))
FUSION = bmx.Fusion({"m": MODEL}, {"u": dist.Normal()})
FORMS = {
    "list": list,
    "int8": lambda v: v.astype(np.int8),
    "big-endian": lambda v: v.astype(">f8"),
    "long double": lambda v: v.astype(np.longdouble),
    "nullable": lambda v: pd.Series(v, INDEX, dtype="Int64"),
    "own index": lambda v: pd.Series(v, INDEX + 100 * v[0]),
    "polars": pl.Series,
}


@cache
def fitted():
    x = {"a": A, "b": B}
    return bmx.fit(FUSION, bmx.Data(x, Y, 9.0)), bmx.select(x, Y)


def answers(x, y):
    fits = bmx.fit(FUSION, bmx.Data(x, y, 9.0)), bmx.select(x, y)
    return [*(each.log_evidence for each in fits), *(each.predict(x).mean[3] for each in fitted())]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_container_gives_the_same_answer(form):
    found = answers({"a": form(A), "b": form(B)}, form(Y))
    np.testing.assert_allclose(found, answers({"a": A, "b": B}, Y), rtol=1e-12)


def test_numbers_held_as_categories_are_numbers_to_a_fit_that_had_numbers():
    frame = pd.DataFrame({"a": A, "b": B})
    for result in fitted():
        found = result.predict(frame.astype("category")).mean
        np.testing.assert_allclose(found, result.predict(frame).mean, rtol=1e-12)


MASKED = np.ma.array(B, mask=np.arange(24) == 3)
RECORDS = np.ma.array(np.rec.fromarrays([A, B], names="a,b").view(np.ndarray))
RECORDS["b"][3] = np.ma.masked
HOLES = {
    "masked": {"a": A, "b": MASKED},
    "masked list": {"a": A, "b": list(MASKED)},
    "masked records": RECORDS,
    "pandas": pd.DataFrame({"a": A, "b": MASKED}).astype("Int64"),
    "polars": pl.DataFrame({"a": A, "b": MASKED.tolist()}),
}


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize("x", HOLES.values(), ids=HOLES)
def test_a_missing_entry_is_named_by_column_and_row(x):
    posterior, selection = fitted()
    for call in [
        lambda: bmx.fit(FUSION, bmx.Data(x, Y, 9.0)),
        lambda: bmx.select(x, Y),
        lambda: posterior.predict(x),
        lambda: FUSION.predict({"u": 1.0}, x),
        lambda: selection.predict(x),
    ]:
        with pytest.raises(ValueError, match=r"'b'.* at row 3"):
            call()


def test_series_in_different_orders_are_ambiguous():
    frame = pd.DataFrame({"t": [1.0, 2, 3], "y": [4.0, 5, 6]}, index=[2, 0, 1])
    with pytest.raises(ValueError, match="y has the same index as x, in another order"):
        bmx.Data(frame[["t"]], frame["y"].sort_index())
    assert bmx.Data(frame["t"], frame["y"]).y.tolist() == [4, 5, 6]
