"""The large examples show what they claim, at a fraction of their size."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def test_many_datasets(run_example):
    stated, true, count = run_example("many_datasets", 300).to_numpy().T
    assert count.sum() == 300
    assert all(abs(true - stated) < 3.5 * np.sqrt(stated * (1 - stated) / count))


def test_ten_million(run_example):
    mean, sd, truth = run_example("ten_million", 100_000).to_numpy().T
    assert all((abs(mean - truth) < 3.5 * sd) & (sd < 0.01))
