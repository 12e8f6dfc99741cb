import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from bmxjax.results.diagnostics import check_convergence, diagnose

NOISE = np.random.default_rng(0).normal(size=(4, 1001))


@pytest.mark.parametrize(
    "draws",
    [
        NOISE,
        lfilter([1], [1, -0.8], NOISE),
        lfilter([1], [1, 0.3], NOISE),
        np.exp(3 * NOISE),
        NOISE * [[1], [1], [1], [3]],
        np.repeat(NOISE, 3, axis=1),
        np.round(NOISE),
    ],
    ids=["independent", "slow", "antithetic", "heavy", "one-wide-chain", "ties", "counts"],
)
def test_diagnostics_match_arviz(draws):
    found = diagnose(draws)
    assert found.r_hat == pytest.approx(array_stats.rhat(draws), abs=1e-3)
    assert found.ess_bulk == pytest.approx(array_stats.ess(draws, method="bulk"), rel=0.05)
    assert found.ess_tail == pytest.approx(
        array_stats.ess(draws, method="tail", prob=(0.05, 0.95)), rel=0.1
    )
    assert found.mcse == pytest.approx(array_stats.mcse(draws, method="mean"), rel=0.05)


def test_verdicts():
    def converged(draws, divergent_share=0.0):
        return not check_convergence({"a": draws[None]}, [divergent_share]).problems[0]

    assert converged(NOISE)
    assert converged(
        np.stack([NOISE, 1 + 1e-16 * NOISE.cumsum(1) / 30], axis=-1)
    )  # A unit diagonal.
    assert not converged(NOISE + np.arange(4)[:, None])
    assert not converged(0 * NOISE)
    assert not converged(NOISE, divergent_share=0.01)


@pytest.mark.parametrize("threshold", [0.0, 1.5])
def test_ranks_of_an_indicator_are_averaged(threshold):
    draws = 1.0 * (threshold < NOISE)
    actual = diagnose(draws)
    assert actual.r_hat == pytest.approx(array_stats.rhat(draws, method="z_scale"), abs=2e-3)
    assert actual.ess_bulk == pytest.approx(array_stats.ess(draws, method="bulk"), rel=0.05)
