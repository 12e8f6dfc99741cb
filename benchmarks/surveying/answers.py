"""Right answers for the data of seed 0, by quadrature, closed forms and enumeration."""

from functools import cache, partial
from itertools import combinations, product

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, ndtr, softmax
from threadpoolctl import threadpool_limits

from .problems import (
    FITTED_ROWS,
    INCLUSION,
    NESTED,
    PRIOR_SD,
    PROBLEMS,
    REGRESSION_ROWS,
    SIGMA,
    TRIALS,
    enumerable,
    fused_mean,
    fusion_terms,
    log_normal,
    prepared,
    regression,
)


def whiten(log_density, mode):
    """Return the mode and a root of the covariance there, refining the units as it goes."""
    root, steps = 0.01 * np.eye(2), 0.01 * np.eye(2)

    def height(z):
        return -log_density(mode + root @ z)

    for _ in range(5):
        mode = mode + root @ minimize(height, np.zeros(2), jac="3-point", tol=1e-4).x
        differences = [
            [height(u + v) - height(u - v) - height(v - u) + height(-u - v) for u in steps]
            for v in steps
        ]
        values, vectors = np.linalg.eigh(np.array(differences) / 0.02**2)
        root = root @ vectors / np.sqrt(np.abs(values))
    return mode, root


def integrate(problem, x, y):
    log_density = partial(problem.log_density, np, x, y)
    mode, root = whiten(log_density, problem.truth)
    axis, step = np.linspace(-9, 9, 31, retstep=True)
    nodes = mode + np.array([*product(axis, axis)]) @ root.T
    logs = np.array([log_density(node) for node in nodes])
    weights = softmax(logs)
    mean = weights @ nodes
    return {
        "nodes": nodes,
        "weights": weights,
        "mean": mean,
        "sd": np.sqrt(weights @ (nodes - mean) ** 2),
        "log density": log_density(mode),
        "log evidence": logsumexp(logs) + np.log(step**2 * abs(np.linalg.det(root))),
    }


@cache
def quadrature(name, n, models=1):
    each = [integrate(PROBLEMS[name], *data) for data in prepared(name, n, 0, models)]
    return each[0] | {"probability": softmax([model["log evidence"] for model in each])}


def density_at_truth(name, n):
    problem = PROBLEMS[name]
    return {"log density": problem.log_density(np, *prepared(name, n, 0)[0], problem.truth)}


@cache
def predictive(points):
    problem, posterior = PROBLEMS["saturation"], quadrature("saturation", FITTED_ROWS)
    x, y = problem.data(points, 0)
    x, weights = fusion_terms(x), posterior["weights"]
    means = fused_mean(problem.means, np, x, posterior["nodes"].T[..., None])
    upper = weights @ means + 2 * x["sd"]
    for _ in range(5):  # Newton's method
        density = weights @ np.exp(log_normal(np, upper, means, x["sd"]))
        upper -= (weights @ ndtr((upper - means) / x["sd"]) - 0.975) / density
    log_score = np.log(weights @ np.exp(log_normal(np, y, means, x["sd"]))).mean()
    return {"prediction": weights @ means, "quantile": upper, "log score": log_score}


def solve_linear(widths, X, y, covariance=None):
    """Return each model's log evidence, posterior mean and Cholesky factor of the precision."""
    if covariance is None:
        X, y, log_scale = X / SIGMA, y / SIGMA, len(y) * np.log(SIGMA)
    else:
        root = np.linalg.cholesky(covariance)
        X, y = (solve_triangular(root, each, lower=True) for each in (X, y))
        log_scale = np.log(np.diag(root)).sum()
    gram, moment, null = X.T @ X, X.T @ y, log_normal(np, y, 0, 1.0).sum() - log_scale
    for k in widths:
        root = np.linalg.cholesky(gram[:k, :k] + np.eye(k) / PRIOR_SD**2)
        mean = cho_solve((root, True), moment[:k])
        yield null + mean @ moment[:k] / 2 - np.log(PRIOR_SD * np.diag(root)).sum(), mean, root


def linear(problem, n):
    evidences, means, _ = zip(*solve_linear(problem.widths, *problem.data(n, 0)))
    return {
        "log evidence": logsumexp(evidences) - np.log(len(evidences)),
        "coefficient": softmax(evidences) @ [mean[0] for mean in means],
    }


def leave_one_out(n):
    (X, y, _), scores = NESTED.data(n, 0), []
    for _, mean, root in solve_linear(NESTED.widths, X, y):
        columns = X[:, : len(mean)]
        kept = 1 - (solve_triangular(root, columns.T / SIGMA, lower=True) ** 2).sum(axis=0)
        scores.append(log_normal(np, (y - columns @ mean) / kept, 0, SIGMA / np.sqrt(kept)))
    densities, weights = np.exp(scores), np.full(len(scores), 1 / len(scores))
    for _ in range(20_000):  # The EM algorithm, for the stacking weights
        weights *= (densities / (weights @ densities)).mean(axis=1)
    return {"elpd": np.sum(scores, axis=1), "weight": weights}


def subsets(X, y):
    """Return each model's terms and its least-squares coefficients, for centred data."""
    p, gram, moment = X.shape[1], X.T @ X, X.T @ y
    for size in range(p + 1):
        terms = np.array([*combinations(range(p), size)], dtype=int)
        fitted = np.linalg.solve(gram[terms[..., None], terms[:, None]], moment[terms, None])
        included, coefficients = np.zeros((2, len(terms), p))
        np.put_along_axis(included, terms, 1, axis=1)
        np.put_along_axis(coefficients, terms, fitted[..., 0], axis=1)
        yield included, coefficients


def log_bayes_factors(slab, n, k, r2):
    def given(g):
        return (n - 1 - k) / 2 * np.log1p(g) - (n - 1) / 2 * np.log1p(g * (1 - r2))

    if slab == "GPrior":
        return given(n)
    if slab == "BIC":
        return -n / 2 * np.log1p(-r2) - k / 2 * np.log(n)
    if slab == "EmpiricalBayes":
        return given(np.maximum(r2 / np.maximum(k, 1) / (1 - r2) * (n - 1 - k) - 1, 0))
    g = np.exp(np.arange(-25, 45, 0.25))[:, None]
    log_priors = {
        "HyperG": -1.5 * np.log1p(g),
        "HyperGN": -1.5 * np.log1p(g / n),
        "ZellnerSiow": -1.5 * np.log(g) - n / (2 * g),
    }
    return logsumexp(given(g) + log_priors[slab] + np.log(g), axis=0)


def enumerate_models(slab, X, y):
    """Return the inclusion probabilities, and the coefficients' means under `GPrior`."""
    X, y, n = X - X.mean(axis=0), y - y.mean(), len(y)
    included, coefficients = map(np.concatenate, zip(*subsets(X, y)))
    k = included.sum(axis=1)
    if slab == "Normal":
        Z = X / X.std(axis=0, ddof=1)
        precisions = Z.T @ Z * included[:, None] * included[..., None] + np.eye(X.shape[1])
        moments = Z.T @ y * included
        explained = (moments * np.linalg.solve(precisions, moments[..., None])[..., 0]).sum(axis=1)
        logs = -np.linalg.slogdet(precisions)[1] / 2 - (n - 1) / 2 * np.log(y @ y - explained)
    else:
        logs = log_bayes_factors(slab, n, k, coefficients @ (X.T @ y) / (y @ y))
    weights = softmax(logs + k * np.log(INCLUSION / (1 - INCLUSION)))
    return {"probability": weights @ included, "coefficient": n / (n + 1) * weights @ coefficients}


def enumeration(slab, models):
    return enumerate_models(slab, *enumerable(models, 0))


def first_response(responses):
    X, Y = regression(REGRESSION_ROWS, 8, 0, responses=(responses,))
    return enumerate_models("GPrior", X, Y[:, 0])


def selected(size):
    X, y = regression(REGRESSION_ROWS, 12, 0)
    answer, new = enumerate_models("GPrior", X, y), regression(size, 12, 0)[0]
    return answer | {"prediction": y.mean() + (new - X.mean(axis=0)) @ answer["coefficient"]}


def cumulants(family, link):
    """Return a family's log normaliser, and its first two derivatives."""
    if family == "poisson":
        return (np.exp(link),) * 3
    trials, chance = TRIALS if family == "binomial" else 1, expit(link)
    return -trials * np.log1p(-chance), trials * chance, trials * chance * (1 - chance)


def laplace(family, Z, y, included):
    """Return each model's log evidence, up to a constant. The first column is the intercept's."""
    d = Z.shape[1]
    precision, products = np.append(1 / 25, np.ones(d - 1)), Z[..., None] * Z[:, None]
    beta, both = np.zeros(included.shape), included[:, None] * included[..., None]
    for _ in range(50):  # Newton's method
        normaliser, mean, variance = cumulants(family, beta @ Z.T)
        hessian = np.tensordot(variance, products, 1) * both + np.diag(precision)
        slope = (y - mean) @ Z * included - precision * beta
        step = np.linalg.solve(hessian, slope[..., None])[..., 0]
        if np.vecdot(step, slope).max() < 1e-5:
            height = beta @ (y @ Z) - normaliser.sum(axis=1) - beta**2 @ precision / 2
            return height - np.linalg.slogdet(hessian)[1] / 2
        beta += step
    raise RuntimeError("Newton's method did not converge.")


def generalised(family, p, n):
    """Return the inclusion probabilities under `Normal`, by Laplace's method on every model."""
    X, y = regression(n, p, 0, family)
    Z = np.column_stack([np.ones(n), (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)])
    included = np.array([*product([1.0], *[(0.0, 1.0)] * p)])
    with threadpool_limits(1):  # On matrices so small, the threads of BLAS only spin.
        logs = np.concatenate([laplace(family, Z, y, part) for part in np.split(included, 128)])
    weights = softmax(logs + included.sum(axis=1) * np.log(INCLUSION / (1 - INCLUSION)))
    return {"probability": weights @ included[:, 1:]}
