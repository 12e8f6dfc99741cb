"""A selection that is stopped resumes, with the same draws, and only the same one does."""

import itertools
import os
import signal
import sys

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import bmxjax as bmx
from bmxjax.selection import bic
from bmxjax.selection.enumeration import batched, blocks
from bmxjax.selection.gibbs import collapsed, joint_sampler

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 5))
Y = X[:, :3] / 2 + RNG.normal(size=(40, 3))
QUICK = {"chains": 4, "draws": 64, "tolerance": 0.2}
LONG = {"method": "gibbs", "chains": 4, "draws": 600, "tolerance": 0.2}


class Counter:
    def __init__(self, monkeypatch, owner, name):
        function = getattr(owner, name)

        def counting(*arguments):
            if next(self.calls) >= self.stop_at:
                raise KeyboardInterrupt
            return function(*arguments)

        monkeypatch.setattr(owner, name, counting)
        # With one core, the calls come in order.
        monkeypatch.setattr(os, "process_cpu_count", lambda: 1, raising=False)

    def run(self, *arguments, stop_at=np.inf, **options):
        self.calls, self.stop_at = itertools.count(), stop_at
        return bmx.select(*arguments, **options), next(self.calls)


def assert_same(result, expected):
    pd.testing.assert_frame_equal(result.coefficients, expected.coefficients, check_exact=True)
    last = (each[-1] if isinstance(each, bmx.Selections) else each for each in (result, expected))
    np.testing.assert_equal(*(each.draws for each in last))


@pytest.mark.slow
def test_a_killed_selection_resumes_with_the_same_draws(tmp_path, monkeypatch, kill_midway):
    path = tmp_path / "run"
    child = kill_midway(__file__, path, 200_000)
    assert child.returncode == -signal.SIGKILL
    counter = Counter(monkeypatch, collapsed, "_stays")
    resumed, left = counter.run(X, Y[:, 0], checkpoint=path, **LONG)
    expected, whole = counter.run(X, Y[:, 0], **LONG)
    assert 0 < left < whole - 20
    assert_same(resumed, expected)


@pytest.mark.parametrize(
    ("y", "options", "owner", "name"),
    [
        (Y[:, 0] > 0, {"family": "bernoulli"}, joint_sampler, "_sweeps"),
        (Y[:, 0] > 0, {"family": "bernoulli", "slab": bmx.slabs.BIC()}, bic, "_maxima"),
        (Y[:, 0], {}, blocks.Blocks, "accumulate"),
        (Y, {}, batched, "_sum_blocks"),
        (Y, {"method": "gibbs"}, collapsed, "_stays"),
    ],
    ids=["joint", "bic", "enumeration", "many-enumerated", "many-sampled"],
)
@pytest.mark.filterwarnings("ignore::bmxjax.ConvergenceWarning")
@pytest.mark.slow
def test_every_method_resumes(y, options, owner, name, tmp_path, monkeypatch):
    # Small batches make these short sums into several steps.
    monkeypatch.setattr(blocks, "models_at_once", lambda *_: 4)
    monkeypatch.setattr(bic, "_BATCH", 4)
    monkeypatch.setattr(batched, "_ELEMENT_CHUNK_SIZE", 1)
    counter, options = Counter(monkeypatch, owner, name), options | QUICK | {"max_sweeps": 64}
    expected, whole = counter.run(X, y, **options)
    with pytest.raises(KeyboardInterrupt):
        counter.run(X, y, stop_at=whole * 3 // 4, checkpoint=tmp_path / "run", **options)
    resumed, left = counter.run(X, y, checkpoint=tmp_path / "run", **options)
    assert 0 < left < 0.7 * whole
    assert_same(resumed, expected)


@pytest.mark.parametrize("y", [Y[:, 0], Y], ids=["one", "many"])
def test_another_selection_is_refused(y, tmp_path):
    call = {"X": X, "y": y, "checkpoint": tmp_path / "run"}
    bmx.select(**call)
    bmx.select(**call, progress=False)
    for change, part in [
        ({"X": X[::-1]}, "data"),
        ({"y": y + 1e-9}, "data"),
        ({"weights": np.arange(1, 41)}, "data"),
        ({"slab": bmx.slabs.GPrior()}, "slab"),
        ({"slab": dist.Normal()}, "slab"),
        ({"model_prior": bmx.model_priors.Uniform()}, "model prior"),
        ({"always": [0]}, "model prior"),
        ({"seed": 1}, "options"),
        ({"tolerance": 0.01}, "options"),
    ]:
        with pytest.raises(ValueError, match=rf"differs in its {part}\."):
            bmx.select(**call | change)


if __name__ == "__main__":
    bmx.select(X, Y[:, 0], checkpoint=sys.argv[1], **LONG)
