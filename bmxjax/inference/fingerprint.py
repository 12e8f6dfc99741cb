"""What tells one fit from another, so that a checkpoint is not resumed by the wrong one."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from bmxjax._compiler.platform import get_platform
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.checkpoints.digests import Inexact, describe_program
from bmxjax._runtime.chunking import row_types
from bmxjax.inference.engine.prior_draws import draw_parameters
from bmxjax.inference.engine.problem import build_placeholders
from bmxjax.likelihoods.base import Likelihood, collect_columns
from bmxjax.likelihoods.black_box import outputs
from bmxjax.models.combination import Combination
from bmxjax.models.data.dataset import Data

_PROBE_COUNT = 4


def describe_fit(
    combination: Combination, datasets: Iterable[Data], options: PyTree
) -> dict[str, Any]:
    datasets = list(datasets)
    likelihoods = combination.likelihoods(datasets[0], jnp.result_type(float))
    if not any(likelihood.host_functions for likelihood in likelihoods):
        datasets = [data.select_columns(collect_columns(likelihoods)) for data in datasets]
    return {
        "data": [(_list_paths(data), data) for data in datasets],
        "model": _describe_models(combination, likelihoods, datasets),
        "options": (options, *describe_platform()),
    }


def describe_platform() -> tuple[str, str]:
    return jnp.result_type(float).name, get_platform()


def _describe_models(
    combination: Combination, likelihoods: list[Likelihood], datasets: list[Data]
) -> PyTree:
    """Code that runs on the host cannot be traced, so some of its results stand for it."""
    prior, first = combination.prior, datasets[0]
    programs = [TracedFunction.trace(lambda z, _: prior.constrain(z), jnp.zeros(prior.size), None)]
    for likelihood in likelihoods:
        data = first.select_columns(likelihood.columns)
        params, row = build_placeholders(prior, likelihood, data), row_types(likelihood.rows(data))
        programs += [
            TracedFunction.trace(partial(likelihood.term, data), params, row),
            *likelihood.kernels,
        ]
    descriptions, probes = [*map(describe_program, programs)], list[Any]()
    host_functions = [
        host_function for likelihood in likelihoods for host_function in likelihood.host_functions
    ]
    has_callback = any(
        re.search(r"\b(pure|io)_callback", description.tree[0]) for description in descriptions
    )
    if host_functions or has_callback:
        draws = draw_parameters(prior, np.random.default_rng(0), _PROBE_COUNT)
        points = [{name: v[index] for name, v in draws.items()} for index in range(_PROBE_COUNT)]
        for data in datasets:
            probes.append(outputs(host_functions, draws, data.x, _PROBE_COUNT))
            if has_callback:
                probes += [combination.pointwise_log_likelihood(p, data) for p in points]
    names = type(combination).__name__, combination.names, prior.names
    return names, combination.probabilities, descriptions, Inexact(probes, 0.45)


def _list_paths(tree: PyTree) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
