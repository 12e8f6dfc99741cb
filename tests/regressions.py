"""Independent answers for `select`: every model fitted alone, with SciPy's quadrature."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy import integrate, optimize, special, stats

import bmxjax as bmx

UNIFORM = bmx.model_priors.Uniform()
G_DENSITIES = {
    "HyperG": lambda g, n: np.log(0.5) - 1.5 * np.log1p(g),
    "HyperGN": lambda g, n: np.log(0.5 / n) - 1.5 * np.log1p(g / n),
    "ZellnerSiow": lambda g, n: stats.invgamma.logpdf(g, 0.5, scale=n / 2),
}


def simulate(n=60, p=6, seed=0, correlation=0.5, effects=(0.8, 0.3)):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) * (1 - correlation) ** 0.5
    X += correlation**0.5 * rng.normal(size=(n, 1))
    return X, X[:, : len(effects)] @ effects + rng.normal(size=n)


def log_factor(g, n, k, unexplained):
    return (n - 1 - k) / 2 * np.log1p(g) - (n - 1) / 2 * np.log1p(g * unexplained)


def over_g(slab, n, k, unexplained):
    """Return the log Bayes factor, and the means of s and s^2, where s = g / (1 + g)."""
    name = type(slab).__name__
    if name == "BIC":
        return -n / 2 * np.log(unexplained) - k / 2 * np.log(n), 1.0, 1.0
    if k == 0:
        return 0.0, 0.0, 0.0
    if name not in G_DENSITIES:
        f = (1 - unexplained) / k / unexplained * (n - 1 - k)
        g = max(f - 1, 0) if name == "EmpiricalBayes" else n if slab.g == "n" else slab.g
        return log_factor(g, n, k, unexplained), g / (1 + g), (g / (1 + g)) ** 2

    def log_integrand(u):
        return log_factor(np.exp(u), n, k, unexplained) + G_DENSITIES[name](np.exp(u), n) + u

    grid = np.linspace(-40, 140, 36_001)
    values = log_integrand(grid)
    weights, s = np.exp(values - values.max()), special.expit(grid)
    total, first, second = (integrate.simpson(weights * s**j, x=grid) for j in range(3))
    return values.max() + np.log(total), first / total, second / total


def brute_force(X, y, slab, log_prior=lambda z: 0.0, groups=None, weights=None):
    """Return the posterior of a conjugate regression. `log_prior` sees the terms' indicators."""
    n, p = X.shape
    weights = np.ones(n) if weights is None else weights
    centre, level = np.average(X, axis=0, weights=weights), np.average(y, weights=weights)
    X, y = (X - centre) * weights[:, None] ** 0.5, (y - level) * weights**0.5
    groups, total, rows = np.arange(p) if groups is None else np.array(groups), y @ y, []
    for z in itertools.product([False, True], repeat=groups.max() + 1):
        if (prior := log_prior(np.array(z))) == -np.inf:
            continue
        A, dof = X[:, (inside := np.array(z)[groups])], n - 3
        k, gram = A.shape[1], A.T @ A
        if isinstance(slab, bmx.slabs.Normal):
            ridge = np.diag(np.diag(gram) / (n - 1) / slab.scale**2)
            inverse = np.linalg.inv(gram + ridge)
            fit = inverse @ A.T @ y
            unexplained, s1, s2 = 1 - y @ A @ fit / total, 1, 1
            value = np.linalg.slogdet(ridge @ inverse)[1] / 2 - (n - 1) / 2 * np.log(unexplained)
        elif k and np.linalg.matrix_rank(A) < k:
            continue
        else:
            inverse, fit = np.linalg.inv(gram), np.linalg.lstsq(A, y)[0]
            unexplained = np.sum((y - A @ fit) ** 2) / total
            value, s1, s2 = over_g(slab, n, k, unexplained)
            dof -= k * isinstance(slab, bmx.slabs.BIC)
        mean, second = np.zeros(p), np.zeros((p, p))
        spread = total * (s1 - s2 * (1 - unexplained)) / dof
        mean[inside] = s1 * fit
        second[np.ix_(inside, inside)] = spread * inverse + s2 * np.outer(fit, fit)
        rows.append((z, value + prior, mean, second, total * (1 - s1 * (1 - unexplained)) / dof))
    models, values, means, seconds, noises = map(np.array, zip(*rows))
    probabilities = special.softmax(values)
    mean, noise = probabilities @ means, probabilities @ noises
    covariance = np.tensordot(probabilities, seconds, 1) - np.outer(mean, mean)

    def predict(rows):
        variance = np.sum((rows - centre) @ covariance * (rows - centre), axis=1)
        return level + (rows - centre) @ mean, variance + noise / weights.sum()

    return SimpleNamespace(
        models=models,
        probabilities=probabilities,
        inclusion=probabilities @ models,
        mean=mean,
        covariance=covariance,
        noise=noise,
        predict=predict,
    )


def by_importance(log_joint, p, extras=1, count=2**15, positive=False):
    """Return the inclusion probabilities and mean of beta under a uniform model prior.

    `log_joint(beta, z, extra)` takes rows of draws. Each model is integrated by quasi-Monte Carlo
    from a wide t distribution at its mode; with `positive`, in the log of its coefficients.
    """
    results = []
    for z in map(np.array, itertools.product([False, True], repeat=p)):

        def unpack(points, z=z):
            beta, free = np.zeros((len(points), p)), points[:, extras:]
            beta[:, z] = np.exp(free) if positive else free
            return beta, log_joint(beta, z, points[:, :extras]) + positive * free.sum(axis=1)

        size = z.sum() + extras
        with np.errstate(all="ignore"):
            mode = optimize.minimize(lambda u: -unpack(u[None])[1][0], np.zeros(size))
            centre, covariance = mode.x, mode.hess_inv
            for _ in range(3):
                scale = 1.2 * np.linalg.cholesky(covariance)
                t = stats.t.ppf(stats.qmc.Sobol(size, seed=1).random(count), 4)
                points = centre + t @ scale.T
                beta, values = unpack(points)
                values = np.nan_to_num(values, nan=-np.inf) - stats.t.logpdf(t, 4).sum(axis=1)
                shares = special.softmax(values)
                centre = shares @ points
                covariance = np.atleast_2d(np.cov(points.T, aweights=shares))
        evidence = special.logsumexp(values) + np.log(np.diag(scale)).sum()
        results.append((z, evidence, shares @ np.where(shares[:, None] > 0, beta, 0)))
    models, evidences, means = map(np.array, zip(*results))
    return special.softmax(evidences) @ models, special.softmax(evidences) @ means


def assert_within_errors(selection, inclusion, slack=1e-4):
    errors = selection.inclusion_error.to_numpy()
    assert selection.converged
    assert errors.max() <= 0.005
    np.testing.assert_array_less(
        np.abs(selection.inclusion_probabilities.to_numpy() - inclusion), 4 * errors + slack
    )
