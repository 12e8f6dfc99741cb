"""Pure JAX functions of arrays: the formulas behind every likelihood.

Each is written for one observation, keeps the dtype that it is given, and works under `jit`,
`vmap` and `grad`. `sum_observations` adds any of them over a data set.
"""

from bmxjax._runtime.summation import sum_observations
from bmxjax.kernels.average import average_log_density, model_probabilities
from bmxjax.kernels.correlated import correlated_fusion_weights, joint_log_density
from bmxjax.kernels.fusion import fuse, fusion_log_density, fusion_weights, mix_means
from bmxjax.kernels.gaussian import gaussian_log_density
from bmxjax.kernels.quantiles import normal_mixture_quantile
from bmxjax.kernels.scores import normal_mixture_scores

__all__ = [
    "average_log_density",
    "correlated_fusion_weights",
    "fuse",
    "fusion_log_density",
    "fusion_weights",
    "gaussian_log_density",
    "joint_log_density",
    "mix_means",
    "model_probabilities",
    "normal_mixture_quantile",
    "normal_mixture_scores",
    "sum_observations",
]
