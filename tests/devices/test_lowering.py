"""The code that an accelerator gets lowers for cuda and tpu, and is right when a CPU runs it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import assert_matches, integrate
from jax._src import pjit
from jax._src.interpreters import pxla
from scipy import stats

import bmxjax as bmx
from bmxjax._compiler.platform import PLATFORM
from bmxjax.inference import conjugate
from bmxjax.inference.engine import executor
from bmxjax.models import prediction

PRIOR = {"a": dist.Normal(0, 3), "k": dist.HalfNormal(2)}
DECAY = bmx.Model(lambda x, p: p["a"] * jnp.exp(-p["k"] * x), 0.01)
FIXED = bmx.Model(lambda x, p: p["a"] * jnp.exp(-x), 0.01)
X = np.linspace(0, 3, 2100)
Y = 2 * np.exp(-1.05 * X) + 0.3 * np.random.default_rng(0).normal(size=len(X))
DATA = bmx.Data(X, Y, 0.08**0.5)


def lower(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert "callback" not in text
    for line in text.splitlines():
        # Otherwise float32 products are rounded to 10 or 7 bits.
        assert "stablehlo.dot_general" not in line or "HIGHEST" in line, line


@pytest.fixture(autouse=True)
def use_accelerator_plan():
    with PLATFORM("gpu"):
        yield


@pytest.fixture
def lowered(monkeypatch):
    """Return a function that has a compiled function lowered, and the names of what was."""
    names = set()

    def watch(module, attribute):
        function = getattr(module, attribute)

        def lower_and_call(*arguments):
            stage = getattr(arguments[0], "stage", arguments[0]) if module is executor else function
            if stage.__name__ not in names:
                names.add(stage.__name__)
                arrays, rest = eqx.partition(arguments, eqx.is_array)
                leaves, layout = jax.tree.flatten(arrays)

                def call_flat(*leaves):
                    arguments = eqx.combine(jax.tree.unflatten(layout, leaves), rest)
                    return jax.tree.leaves(function.__wrapped__(*arguments))

                lower(call_flat, *leaves)
            return function(*arguments)

        monkeypatch.setattr(module, attribute, lower_and_call)

    return watch, names


@pytest.fixture
def count_waits(monkeypatch):
    """Return a function that counts how often a call reads an array after launching a program."""
    events, array_type = [], type(jnp.zeros(()))

    def record(event, function):
        return lambda *arguments, **options: events.append(event) or function(*arguments, **options)

    # Without JAX's fast path, every launch passes through Python.
    jax.clear_caches()
    monkeypatch.setattr(pjit, "_get_fastpath_data", lambda *_, **__: None)
    monkeypatch.setattr(
        pxla.ExecuteReplicated, "__call__", record("L", pxla.ExecuteReplicated.__call__)
    )
    monkeypatch.setattr(array_type, "_value", property(record("R", array_type._value.fget)))
    for name in "__buffer__", "block_until_ready":
        monkeypatch.setattr(array_type, name, record("R", getattr(array_type, name)))

    def count(call):
        events.clear()
        call()
        return "".join(events).count("LR")

    return count


def decay_answer(rows):
    def log_density(a, k):
        prior = stats.norm.logpdf(a, 0, 3) + stats.halfnorm.logpdf(k, 0, 2)
        return prior[:, 0] + stats.norm.logpdf(Y[rows], a * np.exp(-k * X[rows]), 0.3).sum(axis=1)

    reach = 9 / len(X[rows]) ** 0.5
    return integrate(log_density, (2 - reach, 2 + reach), (max(0, 1 - reach), 1 + reach), points=70)


def test_likelihoods_and_their_derivatives():
    models, params = {"decay": DECAY, "fixed": FIXED}, {"a": 2.0, "k": 1.0}
    correlated = bmx.Data(X[:9], Y[:9], covariance=np.eye(9) + 1)
    for combination, data in [
        (bmx.Average(models, PRIOR), DATA),
        (bmx.Fusion(models, PRIOR, model_correlation=0.3), DATA),
        (bmx.Fusion(models, PRIOR), correlated),
        (bmx.Mixture(models, PRIOR, weights=lambda x, p: (0.3, 0.7), of="densities"), DATA),
    ]:
        lower(jax.hessian(combination.log_density), params, data)


@pytest.mark.slow
def test_samplers(lowered):
    watch, names = lowered
    for each in (executor, "_map_chunk"), (conjugate, "_regress"), (prediction, "_quantiles"):
        watch(*each)
    fusion, answer = bmx.Fusion({"decay": DECAY}, PRIOR), decay_answer(np.s_[:])
    for method in "auto", "nuts", "smc", "vi":
        assert_matches(bmx.fit(fusion, DATA, method=method), ["a", "k"], answer)
    bmx.fit(bmx.Fusion({"fixed": FIXED}, PRIOR), DATA).predict(X[:3]).interval()
    stages = {"survey_posterior", "reparameterize", "run_metropolis", "run_nuts", "run_smc"}
    assert names > stages | {"fit_variational", "regression_on", "_quantiles"}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_batches(lowered):
    watch, names = lowered
    watch(executor, "_map_chunk")
    parts = np.s_[::30], np.s_[1::21]
    batch = bmx.Data.stack([DATA.take(rows) for rows in parts])
    average = bmx.Average({"decay": DECAY, "fixed": FIXED}, PRIOR)
    for method in "auto", "smc":
        for rows, post in zip(parts, bmx.fit_batch(average, batch, method=method)):
            assert_matches(post.given("decay"), ["a", "k"], decay_answer(rows))
    assert names > {"survey_posterior", "run_metropolis", "run_smc", "_regress_slice"}


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "method"), [(np.s_[:], "metropolis"), (np.s_[:60:12], "smc")])
def test_a_warm_fit_waits_for_the_device_at_most_ten_times(rows, method, count_waits):
    average, data = bmx.Average({"decay": DECAY}, PRIOR), DATA.take(rows)
    assert count_waits(lambda: [np.asarray(-jnp.sin(data.y)) for _ in range(3)]) == 3
    assert bmx.fit(average, data).methods == {"decay": method}
    assert 3 < count_waits(lambda: bmx.fit(average, data).log_evidence) <= 10
