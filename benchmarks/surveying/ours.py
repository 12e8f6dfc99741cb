"""bmxjax's side of each row. See `measure` for the form of a job."""

import io
from functools import cache

import jax
import numpy as np
import numpyro.distributions as dist

import bmxjax as bmx

from .declarations import declare, declare_linear, side_by_side
from .problems import (
    FITTED_ROWS,
    INCLUSION,
    NESTED,
    PROBLEMS,
    REGRESSION_ROWS,
    SIGMA,
    TRIALS,
    enumerable,
    regression,
)


def fit(name, method, n, seed):
    combination, data = declare(name, n, seed)

    def call():
        post = bmx.fit(combination, data, method=method, seed=seed, progress=False)
        if not isinstance(combination, bmx.Average):
            return {"draws": side_by_side(post.draws), "converged": post.converged}
        return {
            "draws": side_by_side(post.given("f0").draws),
            "probability": [*post.model_probabilities.values()],
            "converged": post.converged,
        }

    return call


def fit_linear(problem, n, seed):
    average, data = declare_linear(problem, n, seed)

    def call():
        post = bmx.fit(average, data, progress=False)
        return {"log evidence": post.log_evidence, "drawn": len(post.draws)}

    return call


def fit_batch(rows, sets, seed):
    fusions, datasets = zip(*(declare("saturation", rows, seed * sets + k) for k in range(sets)))

    def call():
        fits = bmx.fit_batch(fusions[0], bmx.Data.stack(datasets), seed=seed, progress=False)
        return {"draws": fits.draws["b"], "converged": fits.converged.all()}

    return call


def sampled(n, seed, **options):
    return bmx.fit(*declare("saturation", n, seed), progress=False, **options)


def log_evidence(n, seed):
    post = sampled(n, seed)
    return lambda: {"log evidence": post.log_evidence}


def laplace_evidence(name, n, seed):
    problem = declare(name, n, seed)
    return lambda: {"log evidence": float(bmx.laplace_evidence(*problem))}


def optimize(name, n, seed):
    problem = declare(name, n, seed)

    def call():
        best = bmx.optimize(*problem)
        return {"log density": float(best.log_density), "converged": bool(best.converged)}

    return call


@jax.jit
def value_and_gradient(combination, params, data):
    return jax.value_and_grad(combination.log_density)(params, data)


def log_density(jitted, n, seed):
    (fusion, data), params = declare("saturation", n, seed), {"b": PROBLEMS["saturation"].truth}
    if jitted:
        return lambda: {"log density": float(value_and_gradient(fusion, params, data)[0])}
    return lambda: {"log density": float(fusion.log_density(params, data))}


sampled_once = cache(sampled)


def predict(what, points, seed):
    post, (x, y) = sampled_once(FITTED_ROWS, 0), PROBLEMS["saturation"].data(points, seed)

    def call():
        prediction = post.predict(x, kind="observed")
        if what == "interval":
            return {"quantile": np.asarray(prediction.interval(0.95)[1])}
        if what == "score":
            return {"log score": prediction.score(y).log_score}
        return {"prediction": np.asarray(prediction.mean), "sd": np.asarray(prediction.sd)}

    return call


def summary(draws, seed):
    post = sampled(FITTED_ROWS, seed, draws=draws)
    return lambda: {"mean": post.summary()["mean"].to_numpy()}


def solved(n, seed):
    return bmx.fit(*declare_linear(NESTED, n, seed), progress=False)


def average_draws(draws, seed):
    """`fit` makes the draws, so it is timed too."""
    problem = declare_linear(NESTED, FITTED_ROWS, seed)

    def call():
        post = bmx.fit(*problem, draws=draws, progress=False)
        return {"coefficient": np.nansum([b[..., 0] for b in post.draws.values()], 0).mean()}

    return call


def compare(n, seed):
    post = solved(n, seed)
    return lambda: {"elpd": bmx.compare(post)["elpd_loo"].to_numpy()}


def stack(n, seed):
    post = solved(n, seed)
    return lambda: {"weight": [*bmx.stack(post).weights.values()]}


def simulate(n, seed):
    fusion, data = declare("saturation", n, seed)
    return lambda: {"shape": np.asarray(bmx.simulate(fusion, data, seed=seed).y).shape}


def store(what, n, seed):
    post, path = solved(n, seed), f"{n}-{seed}.nc"
    if what == "to_arviz":
        return lambda: {"groups": len(post.to_arviz(log_likelihood=True).groups)}
    if what == "save":
        return lambda: {"saved": bmx.save(post, path, log_likelihood=True)}
    bmx.save(post, path, log_likelihood=False)
    return lambda: {"log evidence": bmx.load(path).log_evidence}


def render(plots):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    for plot in plots:
        plot()
        plt.savefig(io.BytesIO(), format="png")
        plt.close("all")
    return {}


def plot_posterior(n, seed):
    post, (X, y, _) = solved(n, seed), NESTED.data(n, seed)
    prediction = post.predict(X, kind="observed", sigma=SIGMA)
    ranks, some = np.random.default_rng(seed).integers(100, size=n), ["f0.b"]
    plots = [
        lambda: bmx.plots.prediction(post, along=0),
        lambda: bmx.plots.side_by_side({"all": post, "one": post.given("f0")}, along=0),
        lambda: bmx.plots.weights(post, along=0),
        lambda: bmx.plots.weight_map(post, along=(0, 1), models=["f0"]),
        lambda: bmx.plots.model_probabilities(post),
        lambda: bmx.plots.marginals(post, some),
        lambda: bmx.plots.pairs(post, some),
        lambda: bmx.plots.traces(post, some),
        lambda: bmx.plots.calibration(prediction, y),
        lambda: bmx.plots.ranks(ranks, 99),
    ]
    return lambda: render(plots)


def run_select(*arguments, slab="GPrior", **options):
    slab = dist.StudentT(4.0, 0.0, 0.5) if slab == "StudentT" else getattr(bmx.slabs, slab)()
    prior = bmx.model_priors.Bernoulli(INCLUSION)
    return bmx.select(*arguments, slab=slab, model_prior=prior, progress=False, **options)


def inclusion(selection):
    probabilities = np.atleast_2d(selection.inclusion_probabilities)[0]
    return {"probability": probabilities, "converged": np.all(selection.converged)}


def select_by_enumeration(slab, models, seed):
    X, y = enumerable(models, seed)
    return lambda: inclusion(run_select(X, y, slab=slab, method="enumerate"))


def select_by_formula(models, seed):
    import pandas as pd

    X, y = enumerable(models, seed)
    frame = pd.DataFrame(X).add_prefix("x")
    formula, frame = f"y ~ {' + '.join(frame)}", frame.assign(y=y)
    return lambda: inclusion(run_select(formula, data=frame))


def select_by_gibbs(slab, family, p, n, seed):
    # Only the sampler's seed changes, since the runs' differences measure its error.
    X, y = regression(n, p, 0, family)
    options = {"family": family, "trials": TRIALS if family == "binomial" else None}
    return lambda: inclusion(run_select(X, y, slab=slab, method="gibbs", seed=seed, **options))


def select_many(responses, seed):
    X, Y = regression(REGRESSION_ROWS, 8, seed, responses=(responses,))
    return lambda: inclusion(run_select(X, Y))


@jax.jit
def jitted_inclusion(X, y):
    prior = bmx.model_priors.Bernoulli(INCLUSION)
    return bmx.inclusion_probabilities(X, y, slab=bmx.slabs.GPrior(), model_prior=prior)


def inclusion_probabilities(models, seed):
    X, y = enumerable(models, seed)
    return lambda: {"probability": np.asarray(jitted_inclusion(X, y))}


def selection_draws(draws, seed):
    selection = run_select(*regression(REGRESSION_ROWS, 12, seed), draws=draws)
    return lambda: {"coefficient": selection.draws["beta"].mean(axis=(0, 1))}


def selection_predict(points, seed):
    selection, X = run_select(*regression(REGRESSION_ROWS, 12, 0)), regression(points, 12, seed)[0]

    def call():
        prediction = selection.predict(X)
        return {"prediction": np.asarray(prediction.mean), "sd": np.asarray(prediction.sd)}

    return call


def plot_selection(models, seed):
    selection = run_select(*enumerable(models, seed))
    plots = [
        lambda: bmx.plots.inclusion_probabilities(selection),
        lambda: bmx.plots.coefficients(selection),
        lambda: bmx.plots.top_models(selection),
        lambda: bmx.plots.spike_and_slab(selection, "x0"),
    ]
    return lambda: render(plots)
