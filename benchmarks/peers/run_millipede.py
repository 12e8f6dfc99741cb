"""Takes the arguments of run.R, and writes the same results."""

import sys
import time
from pathlib import Path

import millipede
import numpy as np
import pandas as pd
import torch

torch.set_num_threads(1)
directory, peer = Path(sys.argv[1]), sys.argv[2]
n, g, probability, steps, *seeds = map(float, sys.argv[3:])
frame = pd.DataFrame(np.fromfile(directory / "X").reshape(int(n), -1)).rename(columns=str)
p = frame.shape[1]
frame["y"] = np.fromfile(directory / "y")

for seed in seeds:
    began = time.process_time()
    if peer.endswith("logistic"):
        selector = millipede.BernoulliLikelihoodVariableSelector(
            frame, "y", S=probability * p, tau=1.0, tau_intercept=1 / 25
        )
    else:
        # Its subset sampler is meant for very wide data, and a stored X'X for the rest.
        options = {"subset_size": 1024} if p > 10_000 else {"precompute_XX": True}
        selector = millipede.NormalLikelihoodVariableSelector(
            frame, "y", S=probability * p, prior="gprior", c=g, include_intercept=False, **options
        )
    selector.run(T=int(steps), T_burnin=int(steps) // 8, verbosity=None, seed=int(seed))
    with (directory / "results").open("a") as results:
        print(time.process_time() - began, *selector.pip, file=results)
