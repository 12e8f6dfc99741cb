"""Check `select` at its default settings against the reference cases in the given directory."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_table

import bmxjax as bmx
from bmxjax import model_priors, slabs

SLABS = {
    "g-prior": slabs.GPrior(),
    "hyper-g": slabs.HyperG(),
    "hyper-g-n": slabs.HyperGN(),
    "JZS": slabs.ZellnerSiow(),
    "EB-local": slabs.EmpiricalBayes(),
    "BIC": slabs.BIC(),
}
PRIORS = {"uniform": model_priors.Uniform(), "betabinomial11": model_priors.BetaBinomial()}


def select(*arguments, slab=SLABS["g-prior"], model_prior=PRIORS["uniform"], **options):
    return bmx.select(*arguments, slab=slab, model_prior=model_prior, progress=False, **options)


def exact(name, frame, reference):
    absolute, relative = [], []
    for case in json.loads(reference.read_text())["cases"]:
        fit = select(frame, "y", slab=SLABS[case["prior"]], model_prior=PRIORS[case["model_prior"]])
        right, curve = case["exact"], fit.predict(frame[:3])
        top = [model["prob"] for model in right["top_models"]]
        absolute += [
            *fit.inclusion_probabilities - right["pip"],
            *fit.top_models(len(top))["probability"] - top,
        ]
        found = {
            "coef_mean": fit.coefficients["mean"],
            "coef_sd": fit.coefficients["sd"],
            "pred_mean": curve.mean,
            "pred_se_fit": curve.sd,
            "pred_se_obs": fit.predict(frame[:3], kind="observed").sd,
        }
        relative += [
            ratio - 1 for key, values in found.items() for ratio in values / np.array(right[key])
        ]
    return {
        "case": name,
        "probabilities": np.abs(absolute).max(),
        "moments, relative": np.abs(relative).max(),
    }


def sampled(name, right, *arguments, **options):
    fits = [select(*arguments, seed=seed, **options) for seed in range(20)]
    misses = np.abs([fit.inclusion_probabilities.to_numpy() - right for fit in fits])
    scores = (misses / [fit.inclusion_error.to_numpy() for fit in fits]).max(axis=1)
    return {
        "case": name,
        "worst miss": misses[0].max(),
        "in errors": scores[0],
        "worst of 20 seeds": misses.max(),
        "seeds past 4 errors": np.sum(scores > 4),
    }


def awkward(cases):
    base, exact_fit = pd.read_csv(cases / "awkward_base.csv"), [1, 1, 0.090499, 0.090499]
    right, large = [1, 0.9619, 0.095102, 0.096847], pd.read_csv(cases / "awkward_n1000.csv")
    changes = {
        "x1": [base.x1, base.x1 * 1e-6, base.x1 * 1e9, base.x1 + 1e8],
        "y": [base.y * 1e-8, base.y + 1e8],
    }
    fits = [
        (select(base.assign(**{name: v}), "y"), right) for name in changes for v in changes[name]
    ]
    fits += [
        (select(base.assign(y=base.x1 + base.x2), "y"), exact_fit),
        (select(base.assign(x5=base.x1), "y"), [0.5, *right[1:], 0.5]),
        (select(large, "y", slab=slabs.HyperG()), [1, 1, 0.96524, 0.041681]),
    ]
    misses = [np.abs(fit.inclusion_probabilities - values).max() for fit, values in fits]
    median = select(base, "y", slab=slabs.GPrior(1)).given("median").coefficients["mean"][:2]
    return {"case": "awkward", "worst miss": max(*misses, *np.abs(median - [0.59583, 0.20763]))}


def main(cases):
    files = {"hald": "hald.csv", "uscrime": "uscrime_log.csv"}
    print_table(
        exact(name, pd.read_csv(cases / file), cases / f"{name}_reference.json")
        for name, file in files.items()
    )
    print_table([awkward(cases)])
    pima = json.loads((cases / "pima_reference.json").read_text())["normal_slab"]["pip"]["value"]
    fls, wide = (
        pd.read_csv(cases / f"{name}_reference.csv")["pip"].to_numpy() for name in ("fls", "wide")
    )
    data, sparse = np.load(cases / "wide.npz"), model_priors.Bernoulli(0.01)
    print_table(
        [
            sampled(
                "pima",
                pima,
                pd.read_csv(cases / "pima_tr.csv"),
                "type",
                family="bernoulli",
                slab=None,
            ),
            sampled(
                "fls",
                fls,
                pd.read_csv(cases / "fls.csv", index_col=0),
                "y",
                slab=slabs.GPrior(1681),
            ),
            sampled("wide", wide, data["X"], data["y"], slab=slabs.GPrior(500), model_prior=sparse),
        ]
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
