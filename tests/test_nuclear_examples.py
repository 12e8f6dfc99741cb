"""The examples on nuclear masses show what they claim."""

import pytest

pytestmark = pytest.mark.slow


def test_nuclear_masses(run_example, fast_math_flags):
    table = run_example("nuclear_masses").loc[["BMA", "BMM"]]
    rmse, light_rmse, heavy_rmse, coverage, _, log_evidence = table.to_numpy().T
    assert fast_math_flags[-1]
    assert all(rmse < 3)
    assert all(bmm < 0.7 * bma for bma, bmm in (rmse, light_rmse, heavy_rmse))
    assert log_evidence[1] > log_evidence[0] + 500
    assert all(abs(coverage - 0.95) < 0.04)


def test_nuclear_weights(run_example):
    table = run_example("nuclear_weights")
    assert table[1]["process"] < table[1]["softmax"] < table[1]["BMA"]
    assert all(abs(table[4] - 0.95) < 0.04)
