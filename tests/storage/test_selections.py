"""A loaded selection is the one that was saved."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import bmxjax as bmx
from bmxjax.selection.design.reading import read
from bmxjax.selection.design.response import Extras
from bmxjax.selection.regression import Regression
from bmxjax.storage.records import slabs

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "a": RNG.normal(size=60),
        "m/s": RNG.uniform(1, 2, 60),
        "c": RNG.choice(["x", "y/z", "é"], 60),
        "k": RNG.integers(3, size=60),
    }
)
FRAME["y"] = FRAME.a + (FRAME.c == "x") + RNG.normal(size=60)
WIDE = RNG.normal(size=(60, 11))


def assert_same(loaded, original, rows):
    pd.testing.assert_frame_equal(loaded.summary(), original.summary(), rtol=1e-12)
    pd.testing.assert_frame_equal(loaded.top_models(), original.top_models(), rtol=1e-12)
    pd.testing.assert_series_equal(loaded.model_sizes, original.model_sizes, check_exact=True)
    np.testing.assert_equal(loaded.draws, original.draws)
    assert repr(loaded) == repr(original)
    ours, theirs = loaded.predict(rows), original.predict(rows)
    np.testing.assert_allclose([ours.mean, ours.sd], [theirs.mean, theirs.sd], rtol=1e-12)


@pytest.mark.parametrize("method", ["enumerate", "gibbs"])
@pytest.mark.slow_after(1)
def test_a_gaussian_selection(method, again):
    original = bmx.select(WIDE, WIDE[:, 0] + FRAME.a, method=method, tolerance=0.1, chains=4)
    loaded = again(again(original))
    assert_same(loaded, original, WIDE[:3])
    np.testing.assert_equal(loaded.given("best").draws, original.given("best").draws)
    assert_same(again(original.given([])), original.given([]), WIDE[:3])
    pd.testing.assert_frame_equal(loaded.top_models(1500), original.top_models(1500))
    assert loaded.prior_cdf("x0", 0.5) == original.prior_cdf("x0", 0.5)


def test_counts_with_an_offset(again):
    frame = FRAME.assign(y=RNG.poisson(np.exp(FRAME.a)), t=0.1 * FRAME.k)
    original = bmx.select(
        "y ~ a + c", data=frame, family="poisson", offset="t", slab=bmx.slabs.BIC()
    )
    assert_same(again(original), original, frame[:3])


@pytest.mark.slow
def test_names_and_levels_keep_their_types(again):
    names = [3, ("a", 1), pd.Timestamp("2020-01-01", tz="UTC"), 2.5]
    columns = [
        FRAME.a,
        FRAME.c,
        pd.cut(FRAME["m/s"], 2),
        FRAME.k.map(pd.Timestamp).astype("category"),
    ]
    frame = pd.concat(columns, axis=1).set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    original = bmx.select(frame, FRAME.y)
    loaded = again(original)
    assert list(loaded.inclusion_probabilities.index) == names
    assert_same(loaded, original, frame[:3])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ .",
        "y ~ center(a) * c + np.log(`m/s`) + C(k, contr.sum)",
        "y ~ bs(a, df=4) + poly(`m/s`, 2) + C(a > 0) + a:C(c, contr.treatment('é'))",
    ],
)
@pytest.mark.slow_after(1)
def test_a_formula_codes_new_rows_as_it_did(formula, again):
    original = bmx.select(formula, data=FRAME)
    loaded = again(again(original))
    for rows in [FRAME[:1], FRAME[5:20]]:
        np.testing.assert_allclose(loaded.predict(rows).mean, original.predict(rows).mean)


def test_other_code_in_a_formula_runs_only_if_the_caller_gives_it(again):
    formula = "y ~ a.abs() + k"
    original = bmx.select(formula, data=FRAME)
    with pytest.raises(ValueError, match=r"would run 'a.abs\(\)'.*model="):
        again(original).predict(FRAME)
    with pytest.raises(ValueError, match="but the file has"):
        again(original, "y ~ a")
    assert_same(again(original, formula), original, FRAME)


@pytest.mark.parametrize(
    "slab",
    [
        dist.StudentT(3, 0.5, 2),
        dist.Laplace(0, np.array([1.0, 2.0])).to_event(1),
        dist.HalfNormal(2).expand([2]),
        dist.TruncatedNormal(1, 2, low=0.0),
    ],
    ids=lambda slab: type(slab).__name__,
)
def test_a_distribution_is_rebuilt_from_its_arguments(slab):
    values = np.array([0.3, 1.5])
    np.testing.assert_allclose(
        slabs.unpack(slabs.pack(slab)).log_prob(values), slab.log_prob(values)
    )


def test_a_slab_that_holds_code_is_missed_only_when_solving_again():
    slab = dist.TransformedDistribution(dist.Normal(), dist.transforms.AffineTransform(0, 2))
    table = read(WIDE, FRAME.y, None, "gaussian", Extras())
    regression = Regression(table, slabs.unpack(slabs.pack(slab)))
    with pytest.raises(ValueError, match="need the slab"):
        regression.density()


@pytest.mark.filterwarnings("ignore::bmxjax.ConvergenceWarning")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.slow_after(1)
def test_many_responses(family, again):
    X = FRAME[["a", "m/s", "c"]]
    counts = pd.DataFrame(RNG.poisson(3, (60, 3)), columns=pd.Index(["u", 7, "v"], name="gene"))
    # Among Gaussian responses an exact one is fitted alone, and a missing value leaves a fault.
    Y = counts.assign(exact=3 * (X.c == "x") + (family == "poisson"), missing=np.nan)
    original = bmx.select(X, Y, family=family, slab=bmx.slabs.BIC())
    loaded = again(again(original))
    for name in "inclusion_probabilities", "inclusion_error", "coefficients":
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(original, name))
    pd.testing.assert_series_equal(loaded.log_evidence, original.log_evidence)
    assert loaded.problems == original.problems
    assert "missing" in loaded.problems
    ours, theirs = loaded.predict(X[:3]), original.predict(X[:3])
    np.testing.assert_allclose([ours.mean, ours.sd], [theirs.mean, theirs.sd], rtol=1e-12)
    for name in 7, "exact":
        assert_same(loaded[name], original[name], X[:3])
