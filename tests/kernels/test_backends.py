"""Both backends draw from the right distributions, and give the same chains as a plain loop."""

import jax
import numpy as np
import pytest
from scipy import stats

from bmxjax._runtime.backends import NUMPY, TRACED
from bmxjax.inference.samplers.independence import accept_in_order
from bmxjax.inference.samplers.proposals import Normal, Proposal

KEY = np.uint32([3, 0])
COUNT = 200_000


@pytest.mark.parametrize(
    ("method", "arguments", "distribution"),
    [
        ("uniform", (), stats.uniform()),
        ("normal", (), stats.norm()),
        ("chisquare", (3,), stats.chi2(3)),
        ("chisquare", (8,), stats.chi2(8)),
    ],
)
def test_traced_random_numbers_have_their_distribution(method, arguments, distribution):
    draws = jax.jit(lambda key: getattr(TRACED, method)(key, *arguments, (COUNT,)))(KEY)
    assert stats.kstest(draws, distribution.cdf).pvalue > 1e-3


def test_neighbouring_keys_and_indices_give_independent_pairs():
    def draw(first, second):
        return TRACED.uniform(TRACED.fold_in(TRACED.fold_in(KEY, first), second), (64,))

    indices = np.arange(64)
    cells = (
        16 * np.asarray(jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(indices, indices))
    ).astype(int)
    for axis in range(3):
        pairs = 16 * cells.take(indices[::2], axis) + cells.take(indices[1::2], axis)
        assert stats.chisquare(np.bincount(pairs.ravel())).pvalue > 1e-3


def test_parallel_acceptance_is_the_sequential_chain():
    log_weights = np.random.default_rng(0).normal(0, 2, (300, 3))
    thresholds = log_weights[1:] - np.log(np.random.default_rng(1).random((299, 3)))
    visited = accept_in_order(NUMPY, np.random.default_rng(1), log_weights)
    for chain in range(3):
        state = 0
        for step, threshold in enumerate(thresholds[:, chain], start=1):
            state = step if threshold > log_weights[state, chain] else state
            assert visited[chain, step - 1] == 3 * state + chain


@pytest.mark.parametrize("backend", [NUMPY, TRACED], ids=["eager", "traced"])
def test_a_proposal_samples_its_density_and_its_random_walk_keeps_it(backend):
    centers, sds, shares = np.array([-2.0, 9, 1]), np.array([0.3, 1, 2]), np.array([0.3, 0, 0.7])

    def mix(method, x):
        light, heavy = (
            getattr(each, method)(x[:, None])
            for each in (stats.norm(centers, sds), stats.t(3, centers, sds))
        )
        return (0.75 * light + 0.25 * heavy) @ shares

    def run(key):
        normals = [Normal.from_sds(*backend.xp.array([[c], [s]])) for c, s in zip(centers, sds)]
        proposal = Proposal(Proposal.from_normals(*normals).normals, backend.xp.array(shares), 0.25)
        positions = proposal.sample(backend.fold_in(key, 0), COUNT)
        values, steps = proposal.log_density(positions), backend.xp.full(COUNT, 0.8)
        return (
            positions[0],
            values,
            proposal.perturb(backend.fold_in(key, 1), positions, values, steps)[0],
        )

    results = run(np.random.default_rng(0)) if backend is NUMPY else jax.jit(run)(KEY)
    positions, values, moved = map(np.asarray, results)
    np.testing.assert_allclose(values, np.log(mix("pdf", positions)), atol=1e-5)
    assert np.mean(positions != moved) > 0.999
    for draws in positions, moved:
        assert stats.kstest(draws, lambda x: mix("cdf", x)).pvalue > 1e-3
