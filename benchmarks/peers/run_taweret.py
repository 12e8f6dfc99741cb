"""python run_taweret.py case data.npy draws.npy temperatures

Fits one reference case with Taweret's own models and its default sampler, ptemcee, on one thread.
Saves the walkers' draws, and prints the CPU seconds of the sampling.
"""

import sys
import tempfile
import time

import bilby
import numpy as np
from Taweret.mix.bivariate_linear import BivariateLinear
from Taweret.models import coleman_models, samba_models

case, data_path, draws_path, temperatures = sys.argv[1:]
x, y, sigma = np.load(data_path)
Uniform, Normal = bilby.core.prior.Uniform, bilby.core.prior.Normal

if case == "probit":
    models = {
        "f1": samba_models.Loworder(2, "uninformative"),
        "f2": samba_models.Highorder(2, "uninformative"),
    }
    sizes, method, priors = None, "cdf", [Uniform(-20, 20), Uniform(-20, 20)]
else:
    models = {"f1": coleman_models.coleman_model_1(), "f2": coleman_models.coleman_model_2()}
    sizes, method = {"f1": 1, "f2": 1}, "cdf" if case == "probit_densities" else "addstepasym"
    smooth, steps = [Normal(0, 1), Normal(0, 1)], [Uniform(0, 9), Uniform(0, 9), Uniform(0, 1)]
    priors = smooth if method == "cdf" else steps
mixer = BivariateLinear(models, method, sizes, mean_mix=case == "step_means")
mixer.set_prior(bilby.core.prior.PriorDict({f"{method}_{i}": p for i, p in enumerate(priors)}))
if case == "step_means":
    y, sigma = y[:, None], sigma[:, None]

bilby.core.utils.logger.setLevel("ERROR")
bilby.core.utils.random.seed(0)
settings = {
    "sampler": "ptemcee",
    "ntemps": int(temperatures),
    "nwalkers": 40,
    "Tmax": 20,
    "nsamples": 6000,
    "threads": 1,
    "verbose": False,
    "check_point_plot": False,
}
with tempfile.TemporaryDirectory() as directory:
    began = time.process_time()
    result = mixer.train(x, y, sigma, outdir=directory, kwargs_for_sampler=settings)
    seconds = time.process_time() - began
np.save(draws_path, result.samples.reshape(settings["nwalkers"], -1, len(mixer.prior)))
print(seconds)
