"""A model's function means what it means in plain JAX or NumPy, and a result does not change."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bmxjax as bmx

X = np.linspace(0.1, 2, 15)
DATA = bmx.Data(X, 2 * X + np.random.default_rng(0).normal(0, 0.2, 15), 0.2)
INDICES = np.array([3, 119])


def test_a_support_boundary_is_not_moved_by_a_rewritten_division():
    model = bmx.Model.from_distribution(lambda x, p: dist.Uniform(0, x / p["a"]))
    average = bmx.Average({"m": model}, {"a": dist.Uniform(1, 100)})
    data = bmx.Data(np.full(32, 49.0), np.ones(32))
    # The bound is exactly 1, except in jax 0.11, where XLA itself multiplies by a reciprocal.
    bound = jax.jit(jnp.divide)(data.x, 49.0)[0]
    assert average.log_likelihood({"a": 49.0}, data) == (0 if bound == 1 else -np.inf)


def test_a_fit_keeps_writes_to_a_ref(fit):
    def compute_mean(x, p):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += p["a"] * x
        return total[...]

    posterior = fit(bmx.Fusion({"m": bmx.Model(compute_mean)}, {"a": dist.Normal(0, 5)}), DATA)
    expected = stats.multivariate_normal.logpdf(DATA.y, cov=25 * np.outer(X, X) + 0.04 * np.eye(15))
    assert posterior.log_evidence == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x**10,
        lambda x: (x * x) ** 5 - 3 * x,
        lambda x: 1.0 * (x**10 > 10**9),
        lambda x: jnp.where(x > 5, x**10, x) / 7,
        lambda x: x**2 // 7 + x**3 % 5,
    ],
)
def test_an_index_column_does_not_overflow(function):
    model = bmx.Model(lambda x, p: jnp.zeros(200)[x] + function(x))
    assert_allclose(bmx.Fusion({"m": model}).predict({}, INDICES).mean, function(INDICES * 1.0))


def test_a_hash_wraps_around_and_an_unknown_use_of_an_overflow_is_nan():
    def compute_hash(x):
        return (x * 6364136223846793005 + 1) % 7

    def predict(function):
        model = bmx.Model(lambda x, p: jnp.zeros(200)[x] + function(x))
        return bmx.Fusion({"m": model}).predict({}, INDICES).mean

    assert_allclose(predict(compute_hash), compute_hash(INDICES))
    assert_allclose(predict(lambda x: jax.nn.relu(x**10)), [3**10, np.nan])


def test_timestamps_are_not_rounded_to_floats(fit):
    start = 1_700_000_000 * 10**9
    fusion = bmx.Fusion({"m": bmx.Model(lambda x, p: x["t"] - start)})
    x = {"t": start + np.array([1, 30])}
    assert_allclose(fusion.predict({}, x).mean, [1, 30])
    assert_allclose(fit(fusion, bmx.Data(x, [1, 30], 1.0)).log_evidence, -np.log(2 * np.pi))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_an_index_column_of_a_black_box_does_not_overflow(dtype):
    model = bmx.Model.from_numpy(lambda x, p: np.zeros(200)[x["i"]] + (x["i"] - 5) ** 10)
    actual = bmx.Fusion({"m": model}).predict({}, {"i": INDICES.astype(dtype)}).mean
    assert_allclose(actual, (INDICES - 5.0) ** 10)


def test_overflow_in_a_numpyro_model_is_rejected():
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * x**10 / 1e20), obs=y)

    average = bmx.Average({"m": bmx.Model.from_numpyro(model)})
    with pytest.raises(ValueError, match="overflows"):
        average.for_data(bmx.Data(INDICES, [0.0, 1.0]))
    assert average.for_data(bmx.Data(INDICES.astype(float), [0.0, 1.0])).prior.names == ("m.a",)


@pytest.mark.slow
def test_large_counts_do_not_wrap_in_float32(run_program, tmp_path):
    (tmp_path / "counts.py").write_text(
        "import bmxjax as bmx, numpyro.distributions as dist\n"
        "data = bmx.Data({'n': [1, 5_000_000_000]}, [1, 3_000_000_000])\n"
        "model = bmx.Model.from_distribution(lambda x, p: dist.Geometric(0.5 / x['n']))\n"
        "print(data.x['n'][1], data.y[1], bmx.Average({'m': model}).log_likelihood({}, data))"
    )
    actual = np.array(run_program(tmp_path / "counts.py", JAX_ENABLE_X64="0").split(), float)
    assert_allclose(actual, [5e9, 3e9, np.log(0.25) + np.log(1e-10) - 0.3], rtol=1e-5)


def test_an_array_that_changes_after_the_fit_does_not_change_the_result():
    table = np.array([1.0, 0.0])
    model = bmx.Model(lambda x, p: p["a"] * jnp.dot(table, jnp.stack([x, 1.0])))
    posterior = bmx.fit(bmx.Fusion({"m": model}, {"a": dist.Normal(0, 5)}), DATA)
    table[1] = 100.0
    assert posterior.predict([3.0]).mean[0] == pytest.approx(6, abs=0.3)


def test_a_black_box_that_changes_after_the_fit_is_detected(tmp_path):
    exponent = [1.0]
    model = bmx.Model.from_numpy(lambda x, p: p["a"] * x ** exponent[0])
    fusion = bmx.Fusion({"m": model}, {"a": dist.HalfNormal(3)})
    posterior = bmx.fit(fusion, DATA, draws=200)
    expected, exponent[0] = posterior.predict([2.0]).mean, 2.0
    for call in [
        lambda: posterior.predict([2.0]),
        lambda: posterior.log_evidence,
        lambda: posterior.to_arviz(),
        lambda: bmx.simulate(posterior),
    ]:
        with pytest.raises(ValueError, match="model 'm' has changed since the fit"):
            call()
    exponent[0] = 1.0
    assert posterior.predict([2.0]).mean == expected
    bmx.save(posterior, tmp_path / "fit.nc")
    loaded, exponent[0] = bmx.load(tmp_path / "fit.nc", model=fusion), 2.0
    with pytest.raises(ValueError, match="has changed"):
        loaded.predict([2.0])


@pytest.mark.slow
def test_a_numpyro_model_that_changes_after_the_fit_is_not_simulated():
    factor = [1.0]

    def model(x, y):
        numpyro.sample("y", dist.Normal(factor[0] * (x - x.mean())), obs=y)

    posterior = bmx.fit(bmx.Average({"m": bmx.Model.from_numpyro(model)}), DATA)
    factor[0] = 5.0
    with pytest.raises(ValueError, match="has changed since the fit"):
        bmx.simulate(posterior)


def test_a_random_black_box_does_not_count_as_changed():
    rng = np.random.default_rng(0)
    model = bmx.Model.from_numpy(lambda x, p: 2 * x + rng.normal(0, 1e-3, len(x)))
    posterior = bmx.fit(bmx.Fusion({"m": model}), DATA)
    assert posterior.predict([2.0]).mean[0] == pytest.approx(4, abs=0.01)


@pytest.mark.slow
def test_float64_is_not_the_default_on_a_tpu(run_program, tmp_path):
    (tmp_path / "mode.py").write_text("import bmxjax, jax; print(jax.config.jax_enable_x64)")
    assert run_program(tmp_path / "mode.py", JAX_PLATFORMS="tpu,cpu").strip() == "False"
