"""The smaller examples show what they claim."""

import pytest

pytestmark = pytest.mark.slow


def test_two_models(run_example):
    weight, *_ = run_example("two_models").to_numpy().T
    assert (weight[0], weight[-1]) == (1, 0)


def test_select_or_average(run_example):
    table = run_example("select_or_average")
    assert table[2].nunique() == 2
    assert table[3].diff().abs().max() > 5 * table[6].diff().abs().max()


def test_crime_rates(run_example):
    probability, _, averaged_sd, selected, selected_sd = (
        run_example("crime_rates").loc[["Po1", "Po2"]].to_numpy().T
    )
    assert all((probability > 0.4) & (probability < 0.8))
    assert sum(selected != 0) == 1
    assert all(averaged_sd > 2 * selected_sd)


def test_two_expansions(run_example):
    rmse, _, coverage, handover = run_example("two_expansions").to_numpy().T
    assert all((rmse < 0.15) & (coverage > 0.9) & (abs(handover - 0.33) < 0.05))


def test_calibrate_while_mixing(run_example):
    truth, alone, alone_sd, mixed, mixed_sd = run_example("calibrate_while_mixing").to_numpy().T
    assert all(abs(mixed - truth) < 3 * mixed_sd)
    assert all(abs(alone - truth) > 10 * alone_sd)


def test_wells(run_example):
    assert run_example("wells")[1].idxmax() == "hierarchical"


def test_learn_where_models_fail(run_example):
    weight, small, large, fused = run_example("learn_where_models_fail").to_numpy().T
    assert weight[0] > 0.9
    assert weight[-1] < 0.1
    assert min(max(small), max(large)) > 5
    assert all(abs(fused) < small.clip(max=large) + 0.03)


def test_water_waves(run_example):
    mean, sd = run_example("water_waves").to_numpy().T
    assert abs(mean[1] - 9.81) < 2 * sd[1]
    assert sd[1] < sd[0]


def test_galaxy_clusters(run_example):
    log_evidence, _, probability = run_example("galaxy_clusters").to_numpy().T
    # By importance sampling of the region where the means are in order, times 4!.
    assert log_evidence[2] == pytest.approx(-226.60, abs=0.15)
    assert probability[0] < 0.01
