"""A run that is stopped resumes, with the same draws, and only the same run does."""

import platform
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import bmxjax as bmx
from bmxjax._runtime.checkpoints.digests import Fingerprint
from bmxjax._runtime.checkpoints.store import open_checkpoint
from bmxjax.inference.fingerprint import describe_fit
from bmxjax.inference.samplers import nuts, runs

X = np.linspace(0, 3, 30)
DATA = bmx.Data(X, 2 * np.exp(-X) + 0.2 * np.random.default_rng(0).normal(size=30), 0.2)
LONG = {"method": "nuts", "draws": 40_000, "chains": 2}


def decay(scale=3, power=1):
    model = bmx.Model(lambda x, p: p["a"] * jnp.exp(-p["k"] * x**power))
    return bmx.Fusion({"decay": model}, {"a": dist.Normal(0, scale), "k": dist.HalfNormal(2)})


def counted(monkeypatch, module, name, stop_at=None):
    calls, function = [], getattr(module, name)

    def counting(*arguments):
        calls.append(arguments)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(module, name, counting)
    return calls


@pytest.mark.slow
def test_a_killed_fit_resumes_with_the_same_draws(tmp_path, monkeypatch, kill_midway):
    path = tmp_path / "run.checkpoint"
    child = kill_midway(__file__, path, 2_000_000)
    assert child.returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("*-wal"))
    calls = counted(monkeypatch, nuts, "_compiled_block")
    resumed = bmx.fit(decay(), DATA, checkpoint=path, **LONG)
    steps = sum(phase.length for _, phase, _ in calls)
    assert 0 < steps < 79_000
    np.testing.assert_array_equal(resumed.draws["k"], bmx.fit(decay(), DATA, **LONG).draws["k"])


@pytest.mark.slow
def test_a_black_box_is_not_run_again(tmp_path):
    calls = []
    host_function = bmx.Model.from_numpy(lambda x, p: calls.append(1) or p["a"] * np.exp(-x))
    average = bmx.Average({"box": host_function}, {"a": dist.Normal(0, 3)})
    first = bmx.fit(average, DATA, checkpoint=tmp_path / "box")
    count = len(calls)
    again = bmx.fit(average, DATA, checkpoint=tmp_path / "box")
    assert len(calls) - count < count / 100
    assert again.log_evidence == first.log_evidence


@pytest.mark.slow
def test_an_interrupted_batch_resumes(tmp_path, monkeypatch):
    batch = bmx.Data.stack([DATA.take(np.s_[:n]) for n in range(20, 30)])
    expected, options = bmx.fit_batch(decay(), batch, chunk_size=1), {"chunk_size": 1}
    with monkeypatch.context() as patch:
        counted(patch, runs, "check_convergence", stop_at=1)
        with pytest.raises(KeyboardInterrupt):
            bmx.fit_batch(decay(), batch, checkpoint=tmp_path / "batch", **options)
    with closing(sqlite3.connect(tmp_path / "batch")) as connection:
        assert connection.execute("SELECT count(*) FROM results").fetchone()[0] >= 5
    resumed = bmx.fit_batch(decay(), batch, checkpoint=tmp_path / "batch", **options)
    np.testing.assert_array_equal(resumed.draws["k"], expected.draws["k"])


def test_another_run_is_refused_and_nothing_is_overwritten(tmp_path):
    path = tmp_path / "run"
    bmx.fit(decay(), DATA, checkpoint=path)
    before = path.read_bytes()
    for combination, data, seed, part in [
        (decay(), bmx.Data(X, DATA.y, 0.21), 0, "data"),
        (decay(scale=4), DATA, 0, "model"),
        (decay(power=2), DATA, 0, "model"),
        (decay(), DATA, 1, "options"),
    ]:
        with pytest.raises(ValueError, match=f"differs in its {part}"):
            bmx.fit(combination, data, seed=seed, checkpoint=path)
    assert path.read_bytes() == before
    (tmp_path / "notes").write_text("Results that took a year.")
    with closing(sqlite3.connect(tmp_path / "other")) as connection:
        connection.execute("CREATE TABLE results (a)")
    for name in "notes", "other", "no/folder":
        with pytest.raises(ValueError, match="cannot serve as a checkpoint"):
            bmx.fit(decay(), DATA, checkpoint=tmp_path / name)
    assert (tmp_path / "notes").read_text() == "Results that took a year."


def build_piecewise(declare, exponent):
    model = declare(lambda x, p: p["a"] * (x > 1) * x**exponent)
    return bmx.Fusion({"m": model}, {"a": dist.Normal(0, 3)})


def build_counts(kind):
    return bmx.Average({"m": bmx.Model.from_distribution(lambda x, p: kind(0.5))})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (build_piecewise(bmx.Model, 2), build_piecewise(bmx.Model, 3)),
        (build_piecewise(bmx.Model.from_numpy, 2), build_piecewise(bmx.Model.from_numpy, 3)),
        (build_counts(dist.Poisson), build_counts(dist.Geometric)),
    ],
    ids=["exponent", "black-box", "distribution"],
)
def test_models_that_agree_on_the_first_data_set_have_different_identities(first, second):
    datasets = [bmx.Data(x, np.ones(30), 0.1) for x in (X / 3, X)]
    ours, again, other = (
        Fingerprint.of(describe_fit(each, datasets, ())["model"]) for each in (first, first, second)
    )
    assert ours.matches(*again[:2])
    assert not ours.matches(*other[:2])


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_an_identity_ignores_rounding_and_sees_one_changed_value(size):
    values = np.random.default_rng(0).normal(size=size)
    fingerprint = Fingerprint.of(values)
    assert fingerprint.matches(*Fingerprint.of(np.nextafter(values, np.inf))[:2])
    values[size // 2] += 1e-9
    assert not fingerprint.matches(*Fingerprint.of(values)[:2])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.array([1e-19, 3e8, 6e23]), np.array([2e-19, 3e8, 6e23])),
        (np.r_[1e-19, np.full(9999, 6e23)], np.r_[2e-19, np.full(9999, 6e23)]),
        (np.float32([2_459_000, 1]), np.float32([2_459_001, 1])),
        (np.array([0.0, np.inf, 1]), np.array([np.inf, 0, 1])),
        (np.array([1.0, -1]), np.array([-1.0, 1])),
    ],
)
def test_an_identity_sees_a_change_at_any_scale(first, second):
    assert not Fingerprint.of(first).matches(*Fingerprint.of(second)[:2])


@pytest.mark.slow
def test_a_black_box_that_changed_only_in_the_posterior_is_rejected(tmp_path):
    def fit_with_factor(factor):
        host_function = bmx.Model.from_numpy(
            lambda x, p: p["a"] * np.exp(-x) * (factor if p["a"] > 1 else 1)
        )
        fusion = bmx.Fusion({"m": host_function}, {"a": dist.Normal(0, 0.35)})
        return bmx.fit(fusion, DATA, draws=200, checkpoint=tmp_path / "run")

    fit_with_factor(1.0)
    with pytest.raises(ValueError, match="has changed"):
        fit_with_factor(1.1)


def load_or_compute_all(path, compute, count=20):
    with open_checkpoint(path, lambda: {"data": 1}) as checkpoint_store:
        return [
            checkpoint_store.load_or_compute(index, partial(compute, index))
            for index in range(count)
        ]


def test_connections_that_create_one_file_together_all_succeed(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(load_or_compute_all, [tmp_path / "run"] * 8, [np.square] * 8))
    np.testing.assert_array_equal(results, [np.arange(20) ** 2] * 8)
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_a_damaged_result_is_computed_again_and_a_damaged_file_is_named(tmp_path):
    path, compute = tmp_path / "run", lambda index: np.full(2000, index + 0.25)
    expected, content = load_or_compute_all(path, compute), path.read_bytes()
    path.write_bytes(content.replace(np.full(2, 3.25).tobytes(), bytes(16), 1))
    assert path.read_bytes() != content
    np.testing.assert_array_equal(load_or_compute_all(path, compute), expected)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=r"run' cannot serve as a checkpoint.*damaged"):
        load_or_compute_all(path, compute)


def test_a_full_disk_is_named_and_the_call_resumes(tmp_path, monkeypatch):
    connect, calls = sqlite3.connect, []

    def connect_with_limit(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 30")
        return connection

    def compute(index):
        calls.append(index)
        return np.full(2000, index)

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_with_limit)
        with pytest.raises(ValueError, match=r"disk is full.*Free some space"):
            load_or_compute_all(tmp_path / "run", compute)
    calls.clear()
    assert [each[0] for each in load_or_compute_all(tmp_path / "run", compute)] == list(range(20))
    assert 0 not in calls


def test_a_checkpoint_of_the_first_release_starts_afresh(tmp_path):
    with closing(sqlite3.connect(tmp_path / "run")) as connection:
        connection.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA application_id = {int.from_bytes(b'bmxj')};"
            "CREATE TABLE identity (part TEXT PRIMARY KEY, digest BLOB);"
            "CREATE TABLE results (key BLOB PRIMARY KEY, arrays BLOB);"
            "INSERT INTO identity VALUES ('data', x'00');"
        )
    assert load_or_compute_all(tmp_path / "run", np.square, 3) == [0, 1, 4]
    with closing(sqlite3.connect(tmp_path / "run")) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def count_results(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*) FROM results").fetchone()[0]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="It names an x86 instruction set.")
def test_a_checkpoint_resumes_on_another_processor(tmp_path, run_program):
    path = tmp_path / "run"
    bmx.fit(decay(), DATA, checkpoint=path)
    count = count_results(path)
    run_program(__file__, path, "short", XLA_FLAGS="--xla_cpu_max_isa=AVX")
    assert count_results(path) == count > 10


if __name__ == "__main__":
    bmx.fit(decay(), DATA, checkpoint=sys.argv[1], **({} if sys.argv[2:] else LONG))
