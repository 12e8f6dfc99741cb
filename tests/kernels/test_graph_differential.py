"""The optimised sum equals a plain `vmap`, on generated functions and on those with effects."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bmxjax._compiler.rewrites import rewrite
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.hoisting import hoist
from bmxjax._runtime.summation import Sum
from bmxjax.kernels import sum_observations

KEY, TABLE = jax.random.key(3), np.linspace(1, 2, 7)
add_noise = jax.jit(lambda value: value + jax.random.uniform(KEY))


def accumulate_in_ref(left, right):
    total = jax.new_ref(jnp.zeros(()))
    total[...] += left
    total[...] += left
    return total[...] * right


SMOOTH = [
    jnp.add,
    jnp.multiply,
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.sin(a) - jnp.cos(b),
    lambda a, b: (1 + a * a) ** jnp.tanh(b),
    lambda a, b: jnp.stack([a, b]) @ TABLE[:2],
    jnp.logaddexp,
]
OTHER = [
    jnp.maximum,
    lambda a, b: jnp.where(a >= 1, b, -b),
    lambda a, b: jnp.floor(a) + b,
    lambda a, b: jnp.asarray(TABLE)[jnp.clip(a, 0, 6).astype(int)] * b,
    lambda a, b: jnp.sqrt(jnp.abs(a - 1) + 0.25) * jnp.sign(a - 1) + b,
    lambda a, b: jax.lax.cond(a >= 1, jnp.sin, jnp.cos, b),
    lambda a, b: jax.lax.scan(lambda c, _: (add_noise(c * 0.5) + b, None), a, length=2)[0],
    lambda a, b: jax.checkpoint(jnp.floor)(a) * jax.nn.relu(b),
]


def generate_term(seed):
    """Return a random function. Its ratio is exactly 1 at some rows, where rounding matters."""
    rng = np.random.default_rng(seed)
    operations = SMOOTH + (OTHER if seed % 3 else []) + [accumulate_in_ref] * 4 * (seed % 4 == 1)
    steps = [(rng.integers(len(operations)), *rng.integers(5 + i, size=2)) for i in range(6)]

    def term(p, row):
        values = [row["x"] / p["period"], jnp.tanh(row["x"]), row["y"], p["b"][0], p["b"][1]]
        for index, (operation, left, right) in enumerate(steps):
            values.append(operations[operation](values[left * (index > 1)], values[right]))
        return jnp.tanh(sum(values[5:])) + jnp.log1p(row["y"] ** 2) + values[-1]

    return term


PARAMS = {"period": np.array(49.0), "b": np.array([0.3, -1.2])}
ROWS = {"x": np.tile([49.0, 98.0, 20.0, 147.0], 10), "y": np.random.default_rng(0).normal(size=40)}


def evaluate_all_paths(term, params, rows):
    """Return the value and gradient of the plain sum, then those of each path of `Sum`."""

    def compute_hoisted(params):
        return dataclasses.replace(hoist(Sum.of(term, params, rows)), reassociates=True)(params)

    paths = [
        lambda params: jax.vmap(term, (None, 0))(params, rows).sum(),
        lambda params: Sum.of(term, params, rows, optimize=False)(params),
        lambda params: sum_observations(term, params, rows),
        compute_hoisted,
    ]
    return [jax.tree.leaves(jax.value_and_grad(path)(params)) for path in paths]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 30))]
)
def test_generated_functions_match_plain_vmap(seed):
    evaluate = jax.jit(evaluate_all_paths, static_argnums=0)
    expected, *others = map(np.hstack, evaluate(generate_term(seed), PARAMS, ROWS))
    assert np.isfinite(expected).all()
    assert_allclose(others, [expected] * 3, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("outer", "is_rewritten"),
    [
        (jnp.exp, True),
        (jnp.floor, False),
        (lambda ratio: 1 / (1 + ratio), True),
        (lambda ratio: jnp.arctan(1 / (ratio - 1)), False),
        (lambda ratio: ratio % 1, False),
        (lambda ratio: jnp.sqrt(ratio - 1), False),
        (lambda ratio: 1.0 * (ratio >= 1), False),
        (lambda ratio: jax.lax.cond(True, jnp.floor, jnp.ceil, ratio), False),
    ],
)
def test_a_division_is_rewritten_only_before_continuous_functions(outer, is_rewritten):
    program = TracedFunction.trace(lambda p, x: outer(x / p), 49.0, 49.0)
    rewritten = rewrite(program, 49.0, 49.0)
    assert (rewritten is not program) == is_rewritten
    assert_allclose(rewritten(49.0, 49.0), outer(jnp.array(1.0)), rtol=1e-15)


def test_a_callback_sees_every_row_once():
    seen = []

    def term(p, x):
        jax.debug.callback(lambda value: seen.append(float(value)), x)
        return p * x

    assert sum_observations(term, 2.0, jnp.arange(40.0)) == 2 * 780
    jax.effects_barrier()
    assert sorted(seen) == list(range(40))


def test_a_ref_from_outside_can_be_read_but_not_written():
    ref = jax.new_ref(jnp.array(3.0))
    assert sum_observations(lambda p, x: ref[...] * p * x, 2.0, jnp.arange(3.0)) == 18

    def write(p, x):
        ref[...] += x
        return p * x

    with pytest.raises(TypeError, match=r"writes to a jax\.Ref"):
        sum_observations(write, 2.0, jnp.arange(3.0))


def halve_until_small(value):
    return jax.lax.while_loop(lambda v: v > 1, lambda v: v / 2, value)


def call_host(value):
    return jax.pure_callback(np.sqrt, jax.typeof(value), value, vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("function", "is_differentiable"),
    [
        (lambda p, x: jax.lax.cond(x > 0, halve_until_small, jnp.sin, p), False),
        (lambda p, x: jax.lax.map(halve_until_small, p * jnp.ones(2)).sum(), False),
        (lambda p, x: call_host(p * x), False),
        (lambda p, x: p * halve_until_small(x) * call_host(x), True),
        (lambda p, x: jax.lax.fori_loop(0, 3, lambda _, v: v * x, p), True),
    ],
)
def test_a_missing_derivative_is_found_at_any_depth(function, is_differentiable):
    assert (
        TracedFunction.trace(function, 1.0, 1.0).find_gradient_obstacle() is None
    ) == is_differentiable


@pytest.mark.parametrize(
    ("backend", "setting", "expected"),
    [("gpu", None, {"HIGHEST"}), ("tpu", "default", {"DEFAULT"}), ("cpu", None, set())],
)
def test_accelerators_get_full_precision_unless_the_user_sets_one(
    backend, setting, expected, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    vector = np.ones(3, np.float32)
    with jax.default_matmul_precision(setting):
        (step,) = TracedFunction.trace(lambda p, x: p @ x, vector, vector).graph.equations
    assert {each.name for each in step.options["precision"] or ()} == expected
