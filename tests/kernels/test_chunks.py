"""Chunks and blocks change no result."""

import jax
import numpy as np
import pytest

from bmxjax._runtime.chunking import map_in_chunks, over_batch


def double(row):
    return {"sum": 2 * row.sum(), "row": 2 * row}


@pytest.mark.parametrize("n", [1, 8, 9, 23, 24])
def test_every_row_is_mapped_once(n):
    rows = np.random.default_rng(n).normal(size=(n, 3))
    result = jax.jit(lambda rows: map_in_chunks(double, rows, 8))(rows)
    np.testing.assert_allclose(result["row"], 2 * rows)
    np.testing.assert_allclose(result["sum"], 2 * rows.sum(axis=1))


@pytest.mark.parametrize("block", [1, 4, 16])
def test_blocks_cover_the_rows_that_count(block):
    rows = np.random.default_rng(0).normal(size=(16, 3))
    mapped = jax.jit(lambda rows, count: over_batch(double, rows, count, block))
    for count in 1, 5, 16:
        np.testing.assert_allclose(mapped(rows, count)["row"][:count], 2 * rows[:count])
