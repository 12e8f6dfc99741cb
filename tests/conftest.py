import contextlib
import gc
import io
import os
import runpy
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import jax
import pandas as pd
import pytest

import bmxjax as bmx
from bmxjax._runtime.compilation_cache import evict_compiled_code
from bmxjax.inference.policy import Sampling

os.environ["MPLBACKEND"] = "Agg"
ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"

# These take long over a few tests. Left to the end, they would keep the other workers idle.
LONG_FILES = (
    "sampling",
    "smc",
    "lowering",
    "nuclear_examples",
    "sharding",
    "examples",
    "documentation",
    "joint_sampler",
)


def pytest_configure(config):
    """Most of the tests' time is compilation. Child processes inherit these settings."""
    cache_settings = {
        "jax_compilation_cache_dir": str(ROOT / ".jax_cache"),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    for name, value in cache_settings.items():
        jax.config.update(name, type(value)(os.environ.setdefault(name.upper(), str(value))))
    gc.set_threshold(100_000)  # Tracing makes many objects, and few cycles.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    case_counts = Counter()
    for item in items:
        if (marker := item.get_closest_marker("slow_after")) and not item.get_closest_marker(
            "slow"
        ):
            case_counts[item.function] += 1
            if case_counts[item.function] > marker.args[0]:
                item.add_marker("slow")
        if getattr(item, "callspec", None) and item.callspec.params.get("fit") is fit_as_batch:
            case_counts[item.function, "batch"] += 1
            if case_counts[item.function, "batch"] > 1:
                item.add_marker("exhaustive")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONG_FILES)


@pytest.fixture(autouse=True)
def configure_compilation(request):
    """A quick test takes longer to optimise than to run. The tuned kernel sets its own level."""
    evict_compiled_code()
    is_slow = request.node.get_closest_marker("slow") is not None
    # So does a batch of one, unless it runs for long.
    is_long = request.node.get_closest_marker("long_running") is not None
    is_batch = "fit" in request.fixturenames and request.getfixturevalue("fit") is fit_as_batch
    jax.config.update("jax_disable_most_optimizations", (is_batch and not is_long) or not is_slow)


@pytest.fixture
def compilations():
    """Return a context manager that lists the functions compiled inside it."""

    @contextlib.contextmanager
    def record():
        names = []

        def listener(event, duration, fun_name="", **_):
            if event.endswith("backend_compile_duration"):
                names.append(fun_name)

        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)

    return record


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        """Return the printed table, by its first column."""
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        lines = [line for line in capsys.readouterr().out.splitlines()[2:] if "  " in line]
        return pd.read_csv(io.StringIO("\n".join(lines)), sep=r"\s+", header=None, index_col=0)

    return run


@pytest.fixture
def run_program():
    def run(program, *arguments, **environment):
        """Run a file in a new process, for settings that JAX reads once; return what it prints."""
        paths = [str(EXAMPLES.parent / "tests"), *sys.path]
        result = subprocess.run(
            [sys.executable, "-W", "error::UserWarning", program, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def kill_midway():
    def run(program, checkpoint, size):
        """Run a file, kill it once its checkpoint has so many bytes, and return the process."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen([sys.executable, program, checkpoint], env=environment) as child:
            while not checkpoint.exists() or checkpoint.stat().st_size < size:
                assert child.poll() is None
                time.sleep(0.005)
            child.kill()
        return child

    return run


@pytest.fixture
def fast_math_flags(monkeypatch):
    """Return a list that records whether each density that `fit` samples is the tuned kernel."""
    flags, run = [], Sampling.run

    def record(sampling, members):
        problem = sampling.executor.problem
        flags.append(
            problem.plan.use_fast_math and getattr(problem.log_likelihood, "reassociates", True)
        )
        return run(sampling, members)

    monkeypatch.setattr(Sampling, "run", record)
    return flags


def fit_as_batch(combination, data, **options):
    return bmx.fit_batch(combination, bmx.Data.stack([data]), **options)[0]


@pytest.fixture(
    params=[
        pytest.param(bmx.fit, id="fit"),
        pytest.param(fit_as_batch, id="fit_batch", marks=pytest.mark.slow),
    ]
)
def fit(request):
    """Return `fit`, or the same call through `fit_batch`, which has the traced driver."""
    return request.param
