import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import linear_posterior
from scipy import special, stats

import bmxjax as bmx


def test_linear_fusion_has_the_conjugate_posterior_and_predictions(fit):
    rng = np.random.default_rng(0)
    x, y, sigma = rng.uniform(0.5, 2, 40), rng.normal(size=40), rng.uniform(0.1, 0.3, 40)
    covariance = np.array([[1.0, 0.6, 0], [0.6, 2.0, 0], [0, 0, 9.0]])
    prior = {"beta": dist.MultivariateNormal(jnp.array([1.0, -1.0]), covariance[:2, :2])}
    models = {
        "line": bmx.Model.linear(lambda x: [1, x], variance=lambda x, p: x**2, prior=prior),
        "wave": bmx.Model(lambda x, p: p["c"] * jnp.sin(x) + 2, 0.5),
    }
    posterior = fit(bmx.Fusion(models, {"c": dist.Normal(0.5, 3)}), bmx.Data(x, y, sigma))

    variance = 1 / (x**-2 + 2)
    design = np.stack([variance / x**2, variance / x, 2 * variance * np.sin(x)], axis=1)
    mean, spread, log_evidence = linear_posterior(
        design, y - 4 * variance, sigma**2 + variance, np.array([1, -1, 0.5]), covariance
    )
    summary = posterior.summary().loc[["line.beta[0]", "line.beta[1]", "c"]]
    sd = np.sqrt(np.diag(spread))
    expected = np.array([mean, sd, *stats.norm.interval(0.95, mean, sd), 0 * sd]).T
    np.testing.assert_allclose(summary[["mean", "sd", "low", "high", "mcse"]], expected, rtol=1e-9)
    np.testing.assert_allclose(
        [posterior.log_evidence, posterior.log_evidence_error], [log_evidence, 0], rtol=1e-10
    )
    draws = np.column_stack(
        [posterior.draws["line.beta"].reshape(-1, 2), posterior.draws["c"].ravel()]
    )
    np.testing.assert_allclose(
        np.cov(draws.T) / np.outer(sd, sd), spread / np.outer(sd, sd), atol=0.08
    )

    curve, center = np.einsum("ij,jk,ik->i", design, spread, design), design @ mean + 4 * variance
    for kind, total in [
        ("mean", curve),
        ("latent", curve + variance),
        ("observed", curve + variance + sigma**2),
    ]:
        prediction = posterior.predict(x, kind=kind, sigma=sigma if kind == "observed" else None)
        np.testing.assert_allclose(prediction.sd, np.sqrt(total), rtol=1e-9)
        np.testing.assert_allclose(
            prediction.interval(0.8), stats.norm.interval(0.8, center, total**0.5), rtol=1e-9
        )


@pytest.mark.slow
def test_an_ill_conditioned_regression_over_many_chunks(fit):
    rng = np.random.default_rng(1)
    year = rng.uniform(1990, 2020, 100_003)
    y = 1e-3 * (year - 2005) ** 3 + rng.normal(size=len(year))
    model = bmx.Model.linear(
        lambda x: x ** jnp.arange(4), prior={"beta": dist.Normal(0, 1e12).expand([4])}
    )
    posterior = fit(bmx.Fusion({"cubic": model}), bmx.Data(year, y, 1.0))
    expected = np.polynomial.Polynomial.fit(year, y, 3)(year[:5])
    np.testing.assert_allclose(posterior.predict(year[:5]).mean, expected, atol=1e-6)


def test_tabulated_models_need_no_parameters(fit):
    x = {"f1": [1.0, 2.0, 3.0], "f2": [1.2, 2.5, 2.8], "v2": [0.1, 0.0, 0.2]}
    y = np.array([1.1, 2.3, 3.1])
    models = {"f1": bmx.Model.from_columns("f1", 0.05), "f2": bmx.Model.from_columns("f2", "v2")}
    posterior = fit(bmx.Average(models), bmx.Data(x, y, 0.2))
    logs = [
        stats.norm.logpdf(y, x[f], np.sqrt(0.04 + np.array(v))).sum()
        for f, v in [("f1", 0.05), ("f2", x["v2"])]
    ]
    np.testing.assert_allclose(
        list(posterior.model_probabilities.values()), special.softmax(logs), rtol=1e-12
    )
    np.testing.assert_allclose(
        posterior.predict(x).mean, special.softmax(logs) @ [x["f1"], x["f2"]], rtol=1e-12
    )
    assert posterior.draws == {}
    assert posterior.summary().empty
