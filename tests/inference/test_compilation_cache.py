"""Fits of ever new shapes do not use up the process's memory mappings."""

import sys

import numpy as np
import numpyro.distributions as dist
import pytest

import bmxjax as bmx
from bmxjax._runtime import compilation_cache


@pytest.mark.skipif(sys.platform != "linux", reason="The limit is Linux's.")
@pytest.mark.slow
def test_compiled_code_is_dropped_near_the_limit(tmp_path, monkeypatch):
    line = bmx.Fusion({"m": bmx.Model(lambda x, p: p["a"] * x)}, {"a": dist.Normal(0, 1)})

    def mappings_after_a_fit(n):
        post = bmx.fit(line, bmx.Data(np.ones(n), np.ones(n), 1.0))
        assert post.summary().loc["a", "mean"] == pytest.approx(n / (n + 1))
        return compilation_cache._MAPPINGS.read_bytes().count(b"\n")

    counts = [mappings_after_a_fit(n) for n in range(2, 7)]
    (tmp_path / "limit").write_text(str(counts[-1]))
    monkeypatch.setattr(compilation_cache, "_LIMIT", tmp_path / "limit")
    compilation_cache._evict_once.cache_clear()
    assert mappings_after_a_fit(7) < counts[2] < counts[-1]
