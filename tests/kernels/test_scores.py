"""The CRPS from sampled pairs agrees with that from every pair."""

import jax
import numpy as np
import pytest

from bmxjax.kernels.scores import normal_mixture_scores, point_mass_scores


@pytest.mark.parametrize(("count", "tolerance"), [(50, 1e-12), (3000, 0.003), (40_000, 0.005)])
@pytest.mark.slow_after(1)
def test_point_masses_with_uneven_weights(count, tolerance):
    rng = np.random.default_rng(count)
    values, weights = rng.gamma(2, size=count), rng.exponential(size=count) ** 2
    weights[: count // 3] = 0
    weights /= weights.sum()
    order = values.argsort()
    below = weights[order].cumsum()[:-1]
    crps = weights @ np.abs(values - 5) - np.diff(values[order]) @ (below * (1 - below))
    for outcome in (
        jax.jit(point_mass_scores)(5.0, values, weights),
        jax.jit(normal_mixture_scores)(5.0, values, 0 * values, weights),
    ):
        assert outcome.crps == pytest.approx(crps, rel=tolerance)
        assert outcome.below == pytest.approx(weights @ (values < 5))
        assert np.isnan(outcome.log_density)
