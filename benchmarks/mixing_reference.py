"""Mixtures at default settings, against the right answers in a directory of reference cases.

"calibration" gives the worst miss over the seeds, for each of the four small cases. "surface" and
"separation" score held-out data.
"""

import argparse
import warnings
from pathlib import Path

import mixing_cases
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from harness import describe_machine, print_table, timed

import bmxjax as bmx

SEEDS = 20


def calibration(directory):
    def row(name, case):
        reference, names, points = case.reference, case.reference["names"], case.points
        misses = []
        for seed in range(SEEDS):
            post = bmx.fit(case.mixture, case.data, seed=seed, progress=False)
            means = np.array([post.draws[name].mean() for name in names])
            sd = reference.get("mixture_predictive_sd_without_data_noise", np.nan)
            misses.append(
                [
                    np.max(np.abs(means - reference["mean"]) / reference["sd"]),
                    abs(post.log_evidence - reference["log_evidence"]),
                    np.max(np.abs(post.predict(reference.get("grid", [1.0])).sd / sd - 1)),
                ]
            )
        errors = [
            abs(case.mixture.log_likelihood(dict(zip(names, params)), case.data) - right)
            for params, right in (zip(*points.values()) if points else ())
        ]
        return {
            "case": name,
            "method": post.methods["f1"],
            "log likelihood": max(errors, default=np.nan),
        } | dict(zip(["mean / sd", "log evidence", "latent sd, relative"], np.max(misses, axis=0)))

    print_table(row(*case) for case in mixing_cases.load(directory).items())


def scored(name, combination, data, x, y, kind):
    with warnings.catch_warnings(action="ignore"):
        seconds, post = timed(lambda: bmx.fit(combination, data, progress=False))
    scores = post.predict(x, kind=kind).score(y)
    return {
        "combination": name,
        "method": ", ".join(sorted(set(post.methods.values()))),
        "converged": str(post.converged),
        "seconds": seconds,
        "RMSE": scores.rmse,
        "log score": scores.log_score,
        "95% coverage": scores.coverage,
    }


def noise_variance(x, p):
    return p["noise"] ** 2


def surface(directory):
    train, test = (pd.read_csv(directory / f"surface_{part}.csv") for part in ("train", "test"))
    data = bmx.Data(train, train.y)

    def row(name, **options):
        mixture = bmx.Mixture(
            {name: bmx.Model.from_columns(name) for name in ("f1", "f2")},
            {"noise": dist.HalfNormal(1)},
            weights=bmx.weights.GaussianProcess(data, ["x1", "x2"], constraint="none", **options),
            of="means",
            noise_variance=noise_variance,
        )
        return scored(name, mixture, data, test, test.truth, "latent")

    print_table([row("Gaussian process"), row("With no correction", correction=False)])


def separation(directory):
    frame = pd.read_csv(directory / "separation_energies.csv")
    train, test = frame[frame.test == 0], frame[frame.test == 1]
    names, inputs = frame.columns[3:-1], ["Z", "N"]
    data = bmx.Data(train, train.AME2020)
    tables = {name: bmx.Model.from_columns(name) for name in names}
    scaled = {
        name: bmx.Model.from_columns(name, noise_variance, {"noise": dist.HalfNormal(1)})
        for name in names
    }

    def of_densities(weights):
        return bmx.Mixture(scaled, weights=weights, of="densities")

    def of_means(weights):
        prior = {"noise": dist.HalfNormal(1)}
        return bmx.Mixture(
            tables, prior, weights=weights, of="means", noise_variance=noise_variance
        )

    combinations = {
        "BMA": bmx.Average(scaled),
        "Densities, constant": of_densities(bmx.weights.Constant()),
        "Densities, softmax": of_densities(bmx.weights.Softmax(train, inputs)),
        "Means, constant on the simplex": of_means(bmx.weights.Constant()),
        "Means, constant summing to one": of_means(bmx.weights.Constant("sum")),
        "Means, softmax": of_means(bmx.weights.Softmax(train, inputs)),
        "Means, process on the simplex": of_means(bmx.weights.GaussianProcess(train, inputs)),
        "Means, process summing to one": of_means(
            bmx.weights.GaussianProcess(data, inputs, constraint="sum")
        ),
    }
    print_table(
        scored(name, combination, data, test, test.AME2020, "observed")
        for name, combination in combinations.items()
    )


CHECKS = {f.__name__: f for f in (calibration, surface, separation)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=list(CHECKS), help=str(list(CHECKS)))
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    for name in options.names:
        CHECKS[name](options.directory)
