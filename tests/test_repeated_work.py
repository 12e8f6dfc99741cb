"""Work that does not depend on a size, a seed or a data set is not done again for each."""

import numpy as np
import numpyro.distributions as dist
import pytest

import bmxjax as bmx
from bmxjax.results import leave_one_out
from bmxjax.results.metadata import ModelMetadata

X = np.linspace(0, 1, 20)
DATA = bmx.Data(X, 1 + 0.5 * X + 0.3 * np.random.default_rng(2).normal(size=20), 0.3)
AVERAGE = bmx.Average(
    {
        "flat": bmx.Model(lambda x, p: p["a"], 0.01),
        "sloped": bmx.Model(lambda x, p: p["a"] + p["b"] * x, prior={"b": dist.Normal(0, 1)}),
    },
    {"a": dist.Normal(0, 1)},
)


@pytest.fixture(scope="module")
def posterior():
    return bmx.fit(AVERAGE, DATA, draws=100)


def test_data_of_new_lengths_compile_nothing_and_are_copies(compilations):
    values = np.ones(128)
    with compilations() as compiled:
        batch = bmx.Data.stack([bmx.Data({"t": values[:n]}, values[:n], 0.1) for n in (37, 128)])
        batch.aligned(0)
        bmx.Data(X[:9], X[:9], covariance=np.eye(9))
    assert not compiled
    values[:] = 0
    np.testing.assert_array_equal([batch[1].x["t"], batch[1].y], 1)


def test_another_seed_simulates_without_compiling(posterior, compilations):
    first = bmx.simulate(posterior, draws=200)
    with compilations() as compiled:
        second = bmx.simulate(posterior, draws=200, seed=1)
    assert first.model_index.sum() != second.model_index.sum()
    assert not compiled


def test_saving_exporting_and_comparing_share_their_densities(posterior, compilations, tmp_path):
    leave_one_out._pointwise.clear_cache()
    with compilations() as compiled:
        bmx.save(posterior, tmp_path / "fit.nc", log_likelihood=True)
        bmx.compare(posterior)
    assert compiled.count("jit(_pointwise)") == len(AVERAGE.names)


@pytest.mark.slow
def test_a_batch_reads_its_declaration_once(monkeypatch):
    fits, kinds = bmx.fit_batch(AVERAGE, bmx.Data.stack([DATA] * 3), draws=4), []
    monkeypatch.setattr(ModelMetadata, "of", kinds.append)
    assert fits.summary().notna().all(axis=None)
    assert not kinds
