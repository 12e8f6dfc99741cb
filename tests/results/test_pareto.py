"""Pareto smoothing agrees with ArviZ's, and with the tails that it is given."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

from bmxjax.inference.samplers.importance import smooth_weights
from bmxjax.kernels.resampling import resample
from bmxjax.results.leave_one_out import reweighted

SHAPES = np.array([0.2, 0.5, 0.9, 1.5])


def pareto_log_ratios(draws):
    return SHAPES[:, None] * np.random.default_rng(draws).exponential(size=(len(SHAPES), draws))


@pytest.mark.parametrize("draws", [100, 1000, 4000])
def test_weights_and_left_out_densities_match_arviz(draws):
    log_likelihoods = -pareto_log_ratios(draws)
    log_weights, k = array_stats.psislw(log_likelihoods, axis=-1)
    expected = logsumexp(log_weights + log_likelihoods, axis=1) - logsumexp(log_weights, axis=1)
    in_sample = logsumexp(log_likelihoods, axis=1) - np.log(draws)
    np.testing.assert_allclose(reweighted(log_likelihoods), [expected, in_sample, k], atol=1e-9)
    weights, last = smooth_weights(-log_likelihoods[-1])
    np.testing.assert_allclose(weights, softmax(log_weights[-1]), atol=1e-12)
    assert last == pytest.approx(k[-1])


def test_the_shape_of_a_pareto_tail_is_found():
    np.testing.assert_allclose(reweighted(-pareto_log_ratios(10**6))[2], SHAPES, atol=0.1)


def test_level_tied_and_impossible_rows():
    rows = np.tile(-pareto_log_ratios(1000)[0], (4, 1))
    rows[0], rows[1], rows[2, 0] = -3.0, np.repeat(rows[1, :25], 40), -np.inf
    rows[3] -= 1e5
    left_out, in_sample, k = reweighted(rows)
    np.testing.assert_allclose([left_out[0], in_sample[0], k[0]], [-3, -3, 0], atol=1e-12)
    assert left_out[1] == pytest.approx(-np.log(np.exp(-rows[1]).mean()))
    assert (left_out[2], k[2]) == (-np.inf, np.inf)
    assert left_out[3] + 1e5 == pytest.approx(reweighted(rows[3:] + 1e5)[0, 0])


def both_shapes(log_ratios):
    return reweighted(-log_ratios[None])[2, 0], smooth_weights(log_ratios)[1]


@pytest.mark.parametrize("copies", [2, 5, 20])
@pytest.mark.slow_after(1)
def test_copies_of_a_draw_do_not_hide_the_shape(copies):
    rows = np.repeat(pareto_log_ratios(10**6 // copies), copies, axis=1)
    shapes = reweighted(-rows)[2]
    np.testing.assert_allclose(shapes, array_stats.psislw(-rows, axis=-1)[1], atol=0.03)
    assert smooth_weights(rows[-1])[1] == pytest.approx(shapes[-1])


def test_ties_with_the_start_do_not_lighten_the_tail():
    log_ratios = pareto_log_ratios(10**6)[2]
    floored = np.maximum(log_ratios, np.sort(log_ratios)[-1000])
    np.testing.assert_allclose(both_shapes(floored), SHAPES[2], atol=0.15)


@pytest.mark.parametrize("rest", [0.0, -np.inf, pareto_log_ratios(3999)[0]])
@pytest.mark.parametrize("largest", [800.0, 1e5])
def test_one_ratio_that_dwarfs_the_rest(largest, rest):
    assert both_shapes(np.append(largest, np.broadcast_to(rest, 3999))) == (np.inf, np.inf)


def test_bounded_ratios_raise_no_alarm_and_nan_does():
    rows = np.zeros((4, 4000))
    rows[0, :2], rows[1, :60], rows[2, :150], rows[3, 0] = -1e-7, -3, -3, np.nan
    left_out, _, k = reweighted(rows)
    np.testing.assert_allclose(left_out[:3], -np.log(np.exp(-rows[:3]).mean(axis=1)), atol=1e-12)
    assert k[:3].max() <= 0
    assert k[3] == np.inf


@pytest.mark.parametrize("offset", [0.0, 0.5, 1 - 2**-53])
def test_resampling_never_chooses_a_point_without_weight(offset):
    counts = np.bincount(resample(np.array([0, 1.0, 0, 3, 0]), 1000, offset), minlength=5)
    assert not counts[::2].any()
    np.testing.assert_allclose(counts[1::2], [250, 750], atol=1)
