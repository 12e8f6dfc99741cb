"""A loaded posterior or stack is the one that was saved."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bmxjax as bmx

X, GRID = np.linspace(0, 1, 20), np.array([-0.5, 0.3, 2.0])
Y = 1 + 0.5 * X + 0.3 * np.random.default_rng(2).normal(size=20)
DATA, PRIOR = bmx.Data(X, Y, 0.3), {"a": dist.Normal(0, 1)}


def models(slope=1.0, variance=0.01):
    return {
        "flat": bmx.Model(lambda x, p: p["a"], variance),
        "sloped": bmx.Model(
            lambda x, p: p["a"] + slope * p["b"] * x, 0.02, prior={"b": dist.Normal(0, 1)}
        ),
    }


AVERAGE = bmx.Average(
    models() | {"void": bmx.Model(lambda x, p: p["c"], np.inf, prior={"c": dist.Normal()})},
    PRIOR,
    probabilities={"flat": 3, "sloped": 1, "void": 1},
)
FUSION = bmx.Fusion(models(), PRIOR)


@pytest.fixture(scope="module")
def average():
    return bmx.fit(AVERAGE, DATA, draws=100)


def assert_same(loaded, original):
    pd.testing.assert_frame_equal(loaded.summary(), original.summary(), check_exact=True)
    np.testing.assert_equal(loaded.draws, original.draws)
    for name in ["log_evidence", "log_evidence_error", "methods", "problems"]:
        assert getattr(loaded, name) == getattr(original, name)
    assert repr(loaded) == repr(original)


def assert_same_predictions(loaded, original, x=GRID):
    ours, theirs = loaded.predict(x), original.predict(x)
    np.testing.assert_equal([ours.mean, ours.sd], [theirs.mean, theirs.sd])
    np.testing.assert_equal(dict(ours.weights), dict(theirs.weights))


def test_an_average_needs_its_models_only_to_predict(average, again):
    loaded = again(again(average))
    assert_same(loaded, average)
    assert_same(loaded.given("sloped"), average.given("sloped"))
    assert loaded.model_probabilities == average.model_probabilities
    np.testing.assert_equal(loaded.model_index, average.model_index)
    with pytest.raises(ValueError, match="probability 0"):
        loaded.given("void")
    for call in [lambda: loaded.predict(GRID), lambda: bmx.compare(loaded)]:
        with pytest.raises(ValueError, match=r"load\(path, model="):
            call()
    assert_same_predictions(again(loaded, AVERAGE), average)


def test_one_model_of_an_average(average, again):
    loaded = again(average.given("sloped"), AVERAGE)
    assert_same(loaded, average.given("sloped"))
    assert_same_predictions(loaded, average.given("sloped"))
    with pytest.raises(ValueError, match="saved given 'sloped'"):
        loaded.given("flat")


@pytest.mark.slow
def test_a_sampled_mixture_keeps_its_diagnostics_evidence_and_tails(again):
    curves = {"low": bmx.Model(lambda x, p: 1.0), "high": bmx.Model(lambda x, p: 1.5, 0.1)}
    mixture = bmx.Mixture(curves, weights=bmx.weights.Constant(), of="densities")
    posterior = bmx.fit(mixture, DATA)
    loaded = again(posterior, mixture)
    assert_same(loaded, posterior)
    assert_same_predictions(loaded, posterior)
    with pytest.raises(ValueError, match="not what was fitted"):
        again(posterior, bmx.Mixture(curves, weights=bmx.weights.Constant(), of="means"))


def test_a_fit_that_has_not_converged_still_says_so(again):
    host_function = bmx.Average({"box": bmx.Model.from_numpy(lambda x, p: p["a"] + X / 2)}, PRIOR)
    with pytest.warns(bmx.ConvergenceWarning):
        posterior = bmx.fit(host_function, DATA, draws=8)
    assert again(posterior, host_function).problems == posterior.problems != []


def test_tables_keep_their_column_names_and_a_covariance(again):
    x = pd.DataFrame({0: X, 7: X**2, 9: list("ab" * 10)})
    fusion = bmx.Fusion({"f": bmx.Model(lambda x, p: p["a"] * x[0] + x[7], 0.1)}, PRIOR)
    posterior = bmx.fit(fusion, bmx.Data(x, Y, covariance=0.1 * np.eye(20) + 0.05), draws=500)
    loaded = again(posterior, fusion)
    assert_same_predictions(loaded, posterior, x)
    pd.testing.assert_frame_equal(bmx.compare({"f": loaded}), bmx.compare({"f": posterior}))


def test_any_text_is_a_name(again):
    names = ["chain", "draw", "a/b", "a\N{DIVISION SLASH}b", ".", "", "θ 1 ", "v", "v_dim_0", "\0"]
    prior = {name: dist.Normal(index, 1) for index, name in enumerate(names)}
    prior["v"] = dist.Normal().expand([2])
    line = bmx.Model(lambda x, p: p["chain"] + p["a/b"] * x, prior={"m/s": dist.Normal()})
    posterior = bmx.fit(bmx.Average({"N³LO / 2.0": line}, prior), DATA, draws=10)
    assert_same(again(posterior), posterior)
    exported = posterior.to_arviz(log_likelihood=False).posterior
    assert len(exported.data_vars) == len(names) + 1
    np.testing.assert_equal(exported["chain_"].values, posterior.draws["chain"])
    np.testing.assert_equal(exported["v_dim_0"].values, posterior.draws["v_dim_0"])


ONE_ROW = {"flat": bmx.Model(lambda x, p: p["a"] + jnp.where(x == X[2], 0.1, 0), 0.01)}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bmx.Fusion(models(slope=1.001), PRIOR), "its mean at row"),
        (bmx.Fusion(models(variance=0.011), PRIOR), "its mean at row"),
        (bmx.Fusion(models(), PRIOR, noise_variance=0.001), "its log density at row"),
        (bmx.Fusion(models() | ONE_ROW, PRIOR), "mean log density over the data"),
        (bmx.Fusion(dict(reversed(models().items())), PRIOR), "has the models"),
        (bmx.Fusion(models(), PRIOR | {"c": dist.Normal()}), "parameters' shapes"),
        (AVERAGE, "has the kind Average"),
        (models(), "must be the Fusion"),
    ],
    ids=["mean", "variance", "noise", "one-row", "order", "parameters", "kind", "type"],
)
@pytest.mark.slow_after(3)
def test_another_model_is_refused(model, message, again):
    with pytest.raises((ValueError, TypeError), match=message):
        again(bmx.fit(FUSION, DATA, draws=4), model)


def test_stacks_of_fits_and_of_an_averages_models(average, again):
    fits = {"bma": average, "bmm": bmx.fit(FUSION, DATA, draws=100)}
    for stack, model in [
        (bmx.stack(fits), {"bmm": FUSION, "bma": AVERAGE}),
        (bmx.stack(average), AVERAGE),
    ]:
        assert again(stack).weights == stack.weights
        assert_same_predictions(again(stack, model), stack)
    with pytest.raises(ValueError, match="the Stack has 'flat', 'sloped'"):
        again(stack, {"flat": AVERAGE})


@pytest.mark.slow
def test_a_stack_whose_weights_depend_on_x(average, again):
    weights = bmx.weights.Softmax(DATA)
    stack = bmx.stack(average, weights)
    assert_same(again(stack).weights, stack.weights)
    assert_same_predictions(again(stack, (AVERAGE, weights)), stack)
    with pytest.raises(TypeError, match=r"\(models, weights\)"):
        again(stack, AVERAGE)


@pytest.mark.slow
def test_a_batch_with_a_data_set_that_failed(again):
    model = bmx.Fusion({"f": bmx.Model(lambda x, p: p["a"] * jnp.sqrt(x))}, PRIOR)
    datasets = {"bad": bmx.Data(X - 1, Y, 0.3), ("run", 1): DATA, 7: bmx.Data(X[:5], Y[:5], 0.1)}
    with pytest.warns(bmx.ConvergenceWarning):
        batch = bmx.fit_batch(model, bmx.Data.stack(datasets), draws=10)
    loaded = again(batch)
    pd.testing.assert_frame_equal(loaded.summary(), batch.summary())
    np.testing.assert_equal([loaded.draws, loaded.log_evidence], [batch.draws, batch.log_evidence])
    assert (loaded.problems, repr(loaded)) == (batch.problems, repr(batch))
    with pytest.raises(ValueError, match="model="):
        loaded.predict(X)
    with pytest.raises(ValueError, match="no posterior to save"):
        again(loaded[0])
    assert_same_predictions(again(loaded, model), batch, X)
    assert_same_predictions(again(loaded[2], model), batch[2], X)
    with pytest.raises(ValueError, match="not what was fitted"):
        again(loaded, bmx.Fusion({"f": bmx.Model(lambda x, p: p["a"] * x)}, PRIOR))


@pytest.mark.slow
def test_a_numpyro_model_is_read_again_on_the_stored_data(again):
    def line(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) + x / 2, 0.3), obs=y)

    def declare():
        return bmx.Average({"line": bmx.Model.from_numpyro(line)})

    posterior = bmx.fit(declare(), bmx.Data(X, Y))
    assert_same_predictions(again(posterior, declare()), posterior)
