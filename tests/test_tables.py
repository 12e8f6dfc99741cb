"""A table's order, labels, masks and units are part of the data, in every call that reads one."""

from functools import cache

import astropy.table
import astropy.units as u
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose

import bmxjax as bmx

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(24, 2)), columns=["z", "a"], index=RNG.permutation(24))
Y = (3 * FRAME["z"] + RNG.normal(0, 0.1, 24)).rename("y")
COLUMNS = {name: FRAME[name].to_numpy() for name in FRAME}
LINEAR = bmx.Fusion(
    {"m": bmx.Model.linear(lambda x: list(x.values()))}, {"beta": dist.Normal(0, 5).expand([2])}
)
MODELS = {"low": bmx.Model(lambda x, p: 0.0, 1.0), "high": bmx.Model(lambda x, p: 1.0, 1.0)}
TABULATED = bmx.Fusion({name: bmx.Model.from_columns(name, 1.0) for name in FRAME})
HAS_HOLE = np.arange(24) == 3


def convert_to_polars(frame):
    return pytest.importorskip("polars").DataFrame(frame.to_dict("list"))


TABLES = {
    "pandas": lambda: FRAME,
    "dict": lambda: COLUMNS,
    "polars": lambda: convert_to_polars(FRAME),
    "lazy-polars": lambda: convert_to_polars(FRAME).lazy(),
    "arrow": lambda: pa.table(FRAME),
    "arrow-batch": lambda: pa.record_batch(COLUMNS),
    "arrow-arrays": lambda: {name: pa.array(column) for name, column in COLUMNS.items()},
    "astropy": lambda: astropy.table.QTable(COLUMNS, units={"z": u.m}),
    "xarray": lambda: xr.Dataset.from_dataframe(FRAME),
    "records": lambda: FRAME.to_records(index=False),
}


@cache
def fit_both():
    return bmx.fit(LINEAR, bmx.Data(FRAME, Y, 0.1)), bmx.select(FRAME, Y)


@pytest.mark.parametrize("build", TABLES.values(), ids=TABLES)
def test_every_library_gives_its_columns_in_order(build):
    table, (posterior, selection) = build(), fit_both()
    beta = bmx.fit(LINEAR, bmx.Data(table, Y.to_numpy(), 0.1)).summary()["mean"]
    assert_allclose(beta, np.linalg.lstsq(FRAME, Y)[0], atol=1e-3)
    pd.testing.assert_frame_equal(
        bmx.select(table, Y.to_numpy()).coefficients, selection.coefficients
    )
    for result in posterior, selection:
        assert_allclose(result.predict(table).mean, Y, atol=0.35)


def test_new_and_stacked_tables_take_the_order_of_the_first():
    host_function = bmx.Model.from_numpy(lambda x, p: next(iter(x.values())))
    reordered = FRAME[["a", "z"]]
    for fusion, factor in (LINEAR, 3), (bmx.Fusion({"m": host_function}), 1):
        posterior = bmx.fit(fusion, bmx.Data(FRAME, Y, 0.1))
        assert_allclose(posterior.predict(reordered).mean, factor * FRAME["z"], atol=0.15)
    batch = bmx.Data.stack([bmx.Data(table, Y, 0.1) for table in (FRAME, reordered)])
    assert_allclose(bmx.fit_batch(LINEAR, batch).summary()["mean"], [3, 0, 3, 0], atol=0.1)


def test_the_order_survives_jit_and_belongs_to_the_weights(tmp_path):
    model = bmx.Model(jax.jit(lambda x, p: p["b"] * next(iter(x.values()))))
    fusion, reordered = bmx.Fusion({"m": model}, {"b": dist.Normal(0, 5)}), FRAME[["a", "z"]]
    fits = bmx.fit_batch(fusion, bmx.Data.stack([bmx.Data(x, Y, 0.1) for x in (FRAME, reordered)]))
    assert_allclose(fits.summary()["mean"], 3, atol=0.1)
    bmx.save(fits[1], tmp_path / "fit.nc")
    assert_allclose(bmx.load(tmp_path / "fit.nc", model=fusion).predict(FRAME).mean, Y, atol=0.35)
    weights = bmx.weights.Softmax(FRAME, lambda x: list(x.values()))
    models = {name: bmx.Model.from_columns(name, 1.0) for name in FRAME}
    mixture = bmx.Mixture(models, weights=weights, of="means")
    params = {
        name: np.full(shape, 0.5).cumsum().reshape(shape)
        for name, shape in mixture.prior.shapes.items()
    }
    assert_allclose(*(mixture.predict(params, x).mean for x in (FRAME, reordered)))


def test_unread_columns_may_hold_anything():
    odd = {"tags": [["u"] * (1 + k % 2) for k in range(24)], "pairs": [[1.0, 2.0]] * 24}
    table = pa.table(COLUMNS | {"y": Y.to_numpy()} | odd)
    assert bmx.Data(table, Y.to_numpy()).x["pairs"].shape == (24, 2)
    actual = bmx.select("y ~ z + a", data=table).coefficients
    assert_allclose(actual, fit_both()[1].coefficients)


def test_text_and_integer_column_names_mix():
    frame = FRAME.rename(columns={"a": 2020})
    assert bmx.fit(LINEAR, bmx.Data(frame, Y, 0.1)).log_evidence == fit_both()[0].log_evidence
    assert list(bmx.select(frame, Y).inclusion_probabilities.index) == ["z", 2020]
    selection = bmx.select("y ~ .", data=frame.assign(y=Y))
    assert_allclose(selection.predict(frame).mean, fit_both()[1].predict(FRAME).mean)


def test_a_data_array_keeps_its_columns_and_their_labels():
    labelled = xr.DataArray(FRAME, name="X")
    assert list(bmx.select(labelled.drop_vars("dim_1"), Y).coefficients.index) == ["x0", "x1"]
    selection = bmx.select(labelled, Y)
    assert_allclose(selection.predict(labelled[:, ::-1]).mean, fit_both()[1].predict(FRAME).mean)
    posterior = bmx.fit(bmx.Fusion({"m": bmx.Model(lambda x, p: x[0])}), bmx.Data(labelled, Y, 1))
    with pytest.raises(ValueError, match="x has the columns 'a', 'z'"):
        posterior.predict(labelled[:, ::-1])


def test_arrow_categories_keep_their_order():
    frame = FRAME.assign(g=pd.Categorical(["low", "high", "mid"] * 8, ["low", "mid", "high"]))
    actual, expected = (
        bmx.select(each, Y.to_numpy()).coefficients for each in (pa.table(frame), frame)
    )
    pd.testing.assert_frame_equal(actual, expected)


MASKERS = {
    "numpy": lambda values: np.ma.array(values, mask=HAS_HOLE),
    "astropy": lambda values: Masked(values, HAS_HOLE),
    "astropy-column": lambda values: astropy.table.MaskedColumn(values, mask=HAS_HOLE),
    "astropy-quantity": lambda values: Masked(values * u.one, HAS_HOLE),
    "arrow": lambda values: pa.array(values, mask=HAS_HOLE),
    "nullable": lambda values: pd.Series(values).convert_dtypes().mask(HAS_HOLE).array,
}


@pytest.mark.parametrize("mask", MASKERS.values(), ids=MASKERS)
def test_a_masked_entry_is_missing_in_every_argument(mask):
    y, ones, (posterior, selection) = Y.to_numpy(), np.ones(24, int), fit_both()
    x = COLUMNS | {"a": mask(COLUMNS["a"])}
    for call in [
        lambda: bmx.Data(COLUMNS, mask(y)),
        lambda: bmx.Data(COLUMNS, y, mask(ones)),
        lambda: posterior.predict(x),
        lambda: posterior.predict(COLUMNS).score(mask(y)),
        lambda: bmx.select(x, y),
        lambda: bmx.select(COLUMNS, y, weights=mask(ones)),
        lambda: bmx.select(COLUMNS, mask(1 * (y > 0)), family="bernoulli"),
        lambda: selection.predict(x),
    ]:
        with pytest.raises(ValueError, match="at row 3"):
            call()


def test_masks_survive_a_list_of_rows():
    rows = [np.ma.array([1.0, 2.0], mask=[False, index == 1]) for index in range(3)]
    with pytest.raises(ValueError, match="y is NaN at row 1"):
        bmx.Data(np.zeros(3), rows)


def test_conflicting_units_are_rejected_also_after_loading(tmp_path):
    x, y = COLUMNS | {"z": COLUMNS["z"] * u.s}, Y.to_numpy() * u.m
    data, in_hours = bmx.Data(x, y, 0.1 * u.m), x | {"z": x["z"].to(u.h)}
    calls = [
        lambda: bmx.Data(x, y, 10 * u.cm),
        lambda: bmx.Data(x, y, covariance=np.eye(24) * u.cm**2),
        lambda: bmx.Data.stack([data, bmx.Data(x, y.to(u.cm), 10)]),
        lambda: bmx.fit(bmx.Fusion({"m": bmx.Model.from_columns("z")}), data),
        lambda: bmx.fit(bmx.Fusion({"m": bmx.Model.from_numpy(lambda x, p: x["z"] * u.km)}), data),
        lambda: bmx.Data(x, y.value * u.one, 10 * u.percent),
        lambda: TABULATED.predict({}, {"z": y, "a": y.to(u.km)}),
        lambda: bmx.Mixture(
            MODELS, weights=bmx.weights.Switch(in_hours, "z"), of="means"
        ).likelihoods(data, float),
        lambda: bmx.select({"z": x["z"]}, y).predict(in_hours["z"]),
        lambda: bmx.select(x, y, offset=y.to(u.cm)),
        lambda: bmx.Data(
            x, xr.DataArray(y.value, attrs={"units": "m"}), xr.DataArray(1, attrs={"units": "cm"})
        ),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="has the unit"):
            call()
    for result, model in (bmx.fit(LINEAR, data), LINEAR), (bmx.select(x, y), None):
        bmx.save(result, tmp_path / "result.nc")
        for each in result, bmx.load(tmp_path / "result.nc", model=model):
            assert each.predict(x).score(y).rmse < 0.15
            with pytest.raises(ValueError, match=r"\['z'\] has the unit 'h'"):
                each.predict(in_hours)
            with pytest.raises(ValueError, match="y has the unit 'cm'"):
                each.predict(x).score(y.to(u.cm))
    assert bmx.Data(x, y.value * u.ABmag, 0.1 * u.mag).sigma == 0.1
    with pytest.raises(TypeError, match="variance has the unit 'cm2'"):
        bmx.Model(lambda x, p: 0.0, variance=1 * u.cm**2)


def test_conflicting_row_labels_are_rejected_and_the_remedies_work():
    (posterior, selection), moved = fit_both(), Y.sort_index()
    calls = [
        lambda y: bmx.Data(FRAME, y).y,
        lambda y: bmx.Data(FRAME, Y, abs(y)).sigma,
        lambda y: posterior.predict(FRAME, kind="observed", sigma=abs(y)).sd,
        lambda y: posterior.predict(FRAME).score(y).pit,
        lambda y: selection.predict(FRAME).score(y).pit,
        lambda y: bmx.select(FRAME, y).coefficients,
        lambda y: bmx.select(FRAME, Y, weights=abs(y)).coefficients,
        lambda y: bmx.select(COLUMNS, Y, offset=y / 2).coefficients,
        lambda y: posterior.predict(COLUMNS, kind="observed", sigma=abs(Y)).score(y).pit,
        lambda y: bmx.inclusion_probabilities(FRAME, y),
    ]
    for call in calls:
        for y in moved, xr.DataArray(moved):
            with pytest.raises(ValueError, match="in another order"):
                call(y)
        assert_allclose(call(moved.loc[FRAME.index]), call(np.asarray(Y)))


@pytest.mark.parametrize("dropped", [(1, 3), (1, 2)])
def test_series_that_lack_different_rows_are_rejected(dropped):
    x, y = (Y.sort_index().drop(label) for label in dropped)
    for call in bmx.Data, bmx.select:
        with pytest.raises(ValueError, match=r"Row 1 has the label 1 in y, but 2 in [xX]"):
            call(x, y)


def test_conflicting_column_labels_are_rejected():
    covariance = pd.DataFrame(np.diag(np.arange(1.0, 25)), range(24), range(24))
    ordered = covariance.loc[Y.index, Y.index]
    assert_allclose(bmx.Data(FRAME, Y, covariance=ordered).sigma ** 2, Y.index + 1)
    for matrix in covariance, ordered.sort_index(axis=1):
        with pytest.raises(ValueError, match="covariance has the labels"):
            bmx.Data(FRAME, Y, covariance=matrix)
    with pytest.raises(ValueError, match="sigma has the columns 'a', 'z'"):
        bmx.Data(Y, FRAME, abs(FRAME[["a", "z"]]))
    with pytest.raises(ValueError, match="y has the columns 'a', 'z'"):
        bmx.select(Y, FRAME).predict(Y).score(FRAME[["a", "z"]])


def observe_line(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x["z"], 0.1), obs=y)


@pytest.mark.parametrize(
    "model",
    [
        bmx.Model(lambda x, p: p["b"] * x["z"], prior={"b": dist.Normal()}),
        bmx.Model.from_numpy(lambda x, p: 3 * x["z"]),
        bmx.Model.from_numpyro(observe_line),
    ],
    ids=["jax", "numpy", "numpyro"],
)
def test_unread_columns_reach_no_compiled_code(model, compilations):
    wide = pd.concat([pd.DataFrame(np.zeros((24, 300)), FRAME.index), FRAME], axis=1)
    average, options = bmx.Average({"m": model}), {"method": "auto", "draws": 400}
    expected = bmx.fit(average, bmx.Data(FRAME[["z"]], Y, 0.1), **options)
    expected_mean = expected.predict(FRAME[["z"]]).mean
    data = bmx.Data(wide, Y, 0.1)
    assert not any(isinstance(column, jax.Array) for column in data.x.values())
    with compilations() as compiled:
        actual = bmx.fit(average, data, **options)
        assert_allclose(actual.predict(wide).mean, expected_mean)
    assert actual.log_evidence == expected.log_evidence
    # A black box gets the first column of each table to count the rows, and its name differs.
    # "stage" only moves an array to the device.
    assert set(compiled) <= {"jit(stage)"} or actual._components[0].likelihood.host_functions


def test_a_model_that_iterates_gets_every_column_of_a_wide_table():
    wide = pd.DataFrame(np.arange(80.0).reshape(2, 40)).add_prefix("c")
    for declare in bmx.Model, bmx.Model.from_numpy:
        model = declare(lambda x, p: x["c7"] + sum({**x}.values()) / len(x))
        assert_allclose(bmx.Fusion({"m": model}).predict({}, wide).mean, [26.5, 106.5])
