import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import linear_posterior
from scipy import special, stats

import bmxjax as bmx

X = np.linspace(0, 1, 10)
Y = 1 + 0.6 * X + 0.3 * np.random.default_rng(2).normal(size=10)
MODELS = {
    "flat": bmx.Model(lambda x, p: p["a"], 0.01),
    "sloped": bmx.Model(lambda x, p: p["a"] + p["b"] * x, prior={"b": dist.Normal(0, 1)}),
}
FLAT = linear_posterior(np.ones((10, 1)), Y, 0.1, np.zeros(1), np.eye(1))
SLOPED = linear_posterior(np.vander(X, 2, True), Y, 0.09, np.zeros(2), np.eye(2))
WEIGHTS = special.softmax([FLAT[2], SLOPED[2]])


@pytest.fixture(scope="module", params=[("auto", 1e-9), ("nuts", 0.03)], ids=["exact", "nuts"])
def fitted(request):
    method, tolerance = request.param
    average = bmx.Average(MODELS, {"a": dist.Normal(0, 1)})
    return bmx.fit(average, bmx.Data(X, Y, 0.3), method=method, draws=4000), tolerance


def test_summary_weights_the_models_and_conditions_on_existence(fitted):
    posterior, tolerance = fitted
    summary = posterior.summary()
    means, sds = np.array([FLAT[0][0], SLOPED[0][0]]), np.sqrt([FLAT[1][0, 0], SLOPED[1][0, 0]])
    sd = np.sqrt(WEIGHTS @ (sds**2 + means**2) - (WEIGHTS @ means) ** 2)
    expected = [[WEIGHTS @ means, sd, 1], [SLOPED[0][1], SLOPED[1][1, 1] ** 0.5, WEIGHTS[1]]]
    np.testing.assert_allclose(summary[["mean", "sd", "probability"]], expected, atol=tolerance)
    assert WEIGHTS @ stats.norm.cdf(summary.loc["a", "high"], means, sds) == pytest.approx(
        0.975, abs=tolerance / 5
    )


@pytest.mark.slow_after(1)
def test_predictions_are_mixtures_with_true_quantiles(fitted):
    posterior, tolerance = fitted
    row = np.array([1.0, 5.0])
    means = np.array([FLAT[0][0], row @ SLOPED[0]])
    curve = np.array([FLAT[1][0, 0], row @ SLOPED[1] @ row])
    for kind, added in [("mean", [0, 0]), ("latent", [0.01, 0]), ("observed", [0.1, 0.09])]:
        prediction = posterior.predict([5.0], kind=kind)
        variance = WEIGHTS @ (curve + added + means**2) - (WEIGHTS @ means) ** 2
        np.testing.assert_allclose(
            [prediction.mean[0], prediction.sd[0]], [WEIGHTS @ means, variance**0.5], rtol=tolerance
        )
        reached = (
            stats.norm.cdf(np.array(prediction.interval(0.9)), means, np.sqrt(curve + added))
            @ WEIGHTS
        )
        np.testing.assert_allclose(reached, [0.05, 0.95], atol=tolerance / 3)
        np.testing.assert_allclose(
            np.ravel(list(prediction.weights.values())), WEIGHTS, atol=tolerance / 3
        )


def test_draws_are_a_resample_with_nan_for_absent_parameters(fitted):
    posterior, _ = fitted
    assert posterior.model_index.mean() == pytest.approx(
        posterior.model_probabilities["sloped"], abs=1e-3
    )
    np.testing.assert_array_equal(np.isnan(posterior.draws["sloped.b"]), posterior.model_index == 0)
    assert list(posterior.given("flat").draws) == ["a"]


def test_expect_takes_jax_and_numpy_functions(fitted):
    posterior, _ = fitted
    expected = WEIGHTS[1] * SLOPED[0][1]
    assert posterior.expect(lambda p: jnp.nan_to_num(p["sloped.b"])) == pytest.approx(
        expected, abs=0.02
    )
    assert posterior.expect(lambda p: np.exp(p["a"])) == pytest.approx(
        posterior.expect(lambda p: jnp.exp(p["a"]))
    )
    with pytest.raises(ValueError, match=r"lacks 'sloped\.b'.*given"):
        posterior.expect(lambda p: p["sloped.b"])


def test_select_then_infer(fitted):
    posterior, tolerance = fitted
    assert posterior.best_model == list(MODELS)[WEIGHTS.argmax()]
    selected = posterior.given("sloped")
    assert selected.log_evidence == pytest.approx(SLOPED[2], abs=tolerance)
    np.testing.assert_allclose(selected.summary()["mean"], SLOPED[0], atol=tolerance)
    assert "P(sloped) = 0." in repr(posterior)
    assert "given 'sloped'" in repr(selected)
