"""The exact posterior, summed over every model.

Only each block's totals are kept. The best models and the draws come from visiting the few blocks
that hold them again.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax.inference.options import progress_bar
from bmxjax.selection.conjugate.posterior import Conjugate, Ensemble
from bmxjax.selection.enumeration.blocks import BlockAccumulator, Blocks
from bmxjax.selection.enumeration.planning import Plan
from bmxjax.selection.estimates import SelectionEstimates
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.pooling import Part, Pooled
from bmxjax.selection.space import Models, Space


def enumerate_models(
    problem: Conjugate, space: Space, plan: Plan, settings: Settings, rng: np.random.Generator
) -> SelectionEstimates:
    blocks, accumulators, normals = Blocks(problem, space, plan), [], settings.normals
    recalled = partial(_load_or_compute_block_sums, blocks, settings.checkpoint_store)
    with progress_bar("models", settings.progress) as bar:
        bar.total = len(plan.listed) << len(plan.branched)
        for accumulator in blocks.map(recalled, np.arange(len(plan.listed))):
            accumulators.append(accumulator)
            bar.update(len(accumulator.max_log_weights) << len(plan.branched))
    max_log_weights = np.concatenate([accumulator.max_log_weights for accumulator in accumulators])
    log_masses = np.concatenate([accumulator.log_masses for accumulator in accumulators])
    # Summing relative to the peak keeps the total at 1 when the log weights are in the millions.
    max_log_weight = max_log_weights.max()
    total = sum(
        np.exp(accumulator.scale - max_log_weight) * accumulator.sizes.sum()
        for accumulator in accumulators
    )
    factors = [np.exp(accumulator.scale - max_log_weight) / total for accumulator in accumulators]
    inclusion = np.dot(factors, [accumulator.columns for accumulator in accumulators])[
        space.terms.starts
    ]
    sizes = np.dot(factors, [accumulator.sizes for accumulator in accumulators])
    pooled = Pooled.of(
        [accumulator.part.scaled(f) for f, accumulator in zip(factors, accumulators)]
    )

    def top(count: int) -> tuple[Models, np.ndarray]:
        models, log_weights = blocks.best(
            np.argsort(-max_log_weights, kind="stable")[:count], count
        )
        return models, np.exp(log_weights - max_log_weight) / total

    shuffle, rng = rng.spawn(2)
    ensemble = Ensemble(
        problem, lambda: shuffle.permutation(blocks.stratified(log_masses, normals)), rng, pooled
    )
    inclusion = np.where(space.always, 1.0, np.minimum(inclusion, 1))
    return SelectionEstimates(
        "enumerate",
        inclusion,
        0 * inclusion,
        sizes,
        top,
        ensemble,
        [],
        max_log_weight + np.log(total),
    )


def _load_or_compute_block_sums(
    blocks: Blocks, checkpoint_store: CheckpointStore, indices: np.ndarray
) -> BlockAccumulator:
    """A checkpoint holds plain arrays, so the sparse matrix goes in as its three."""

    def compute() -> tuple[Any, ...]:
        *sums, (*moments, within, noise) = blocks.accumulate(indices)
        return sums, moments, (within.data, within.indices, within.indptr), noise

    inputs, like = (blocks.listed[indices], blocks.branched), ([0] * 5, [0] * 3, (0, 0, 0), 0)
    sums, moments, entries, noise = checkpoint_store.load_or_compute(inputs, compute, like)
    within = sparse.csr_array(entries, shape=(blocks.design.p,) * 2)
    return BlockAccumulator._make([*sums, Part._make([*moments, within, float(noise)])])
