"""Check the fusion of the two expansions against a reference file, whose path is the argument.

The file maps each case to its model_mean and model_sd, by model and point, and to the right
mixed_mean, mixed_sd and weights.
"""

import json
import sys
from pathlib import Path

import numpy as np
from harness import print_table

import bmxjax as bmx


def largest_relative_errors(name, case):
    x, models = {}, {}
    for k, (mean, sd) in enumerate(zip(case["model_mean"], case["model_sd"])):
        x |= {f"mean {k}": mean, f"variance {k}": np.square(sd)}
        models[str(k)] = bmx.Model.from_columns(f"mean {k}", f"variance {k}")
    prediction = bmx.Fusion(models).predict({}, x)
    weights = list(prediction.weights.values())
    found = {"mixed_mean": prediction.mean, "mixed_sd": prediction.sd, "weights": weights}
    return {"case": name} | {k: np.abs(np.divide(v, case[k]) - 1).max() for k, v in found.items()}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    print_table(largest_relative_errors(*case) for case in cases.items())
