"""Results pass between processes, with their models where those pickle."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import picklable
import pytest
from picklable import PRIOR, X, Y

import bmxjax as bmx

DATA = bmx.Data(X, Y, 0.3)
FRAME = pd.DataFrame({"a": X, "b": np.cos(9 * X), "c": [*"uv"] * 10, "y": Y})


def pickled(result):
    return pickle.loads(pickle.dumps(result))


def assert_same(ours, theirs, x=X):
    assert repr(ours) == repr(theirs)
    if hasattr(theirs, "draws"):
        np.testing.assert_equal(ours.draws, theirs.draws)
    ours, theirs = ours.predict(x), theirs.predict(x)
    np.testing.assert_allclose([ours.mean, ours.sd], [theirs.mean, theirs.sd], rtol=1e-12)


@pytest.mark.slow
def test_a_posterior_comes_back_from_another_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(picklable.fit).result(), picklable.fit())


@pytest.mark.slow
def test_a_stack_and_a_batch():
    batch = bmx.fit_batch(picklable.average(), bmx.Data.stack([DATA, DATA]), draws=4)
    for result in bmx.stack(picklable.fit()), batch:
        assert_same(pickled(result), result)


@pytest.mark.slow
def test_a_sampled_numpyro_hierarchy():
    average = bmx.Average({"m": bmx.Model.from_numpyro(picklable.hierarchy)})
    posterior = bmx.fit(average, bmx.Data(X, Y))
    assert_same(pickled(posterior), posterior)


def test_a_lambda_is_left_out_of_a_pickle_but_not_of_a_copy(again):
    fusion = bmx.Fusion({"m": bmx.Model(lambda x, p: p["a"] + x)}, PRIOR)
    posterior = bmx.fit(fusion, DATA, draws=10)
    restored = pickled(pickled(posterior))
    pd.testing.assert_frame_equal(restored.summary(), posterior.summary())
    with pytest.raises(ValueError, match=r"lambda.*load\(path, model="):
        restored.predict(X)
    for each in again(restored, fusion), copy.copy(posterior), copy.deepcopy(posterior):
        assert_same(each, posterior)


def test_a_model_that_has_changed_is_left_out(monkeypatch):
    content = pickle.dumps(picklable.fit())
    monkeypatch.setattr(picklable, "SLOPE", 0.6)
    with pytest.warns(UserWarning, match="without its models.*not what was fitted"):
        restored = pickle.loads(content)
    with pytest.raises(ValueError, match="needs the models' code"):
        restored.predict(X)


def test_selections():
    one, many = bmx.select("y ~ b.abs() + a + c", data=FRAME), bmx.select(FRAME, ["y", "b"])
    for result in one, many:
        assert_same(pickled(pickled(result)), result, FRAME)


def test_a_pickle_does_not_vouch_for_a_files_formula(again):
    loaded = again(bmx.select("y ~ b.abs() + a", data=FRAME))
    with pytest.raises(ValueError, match="code from a file"):
        pickled(loaded).predict(FRAME)
