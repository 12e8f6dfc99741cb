import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bmxjax._compiler.rewrites import rewrite
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.hoisting import hoist
from bmxjax._runtime.summation import Sum
from bmxjax.kernels import sum_observations


def term(p, row):
    mean = p["a"] * jnp.sin(p["b"][0] * row["x"]) / (1 + p["b"][1] * row["x"] ** 2)
    mean += row["x"] ** p["a"] + jnp.tanh(jnp.exp(-row["x"] * jnp.arange(len(p["c"]))) @ p["c"])
    return -((row["y"] - mean) ** 2) + jnp.log(row["x"]) + jnp.log(p["a"])


def plain(p, rows):
    return jax.vmap(term, (None, 0))(p, rows).sum()


def problem(n, width):
    rng = np.random.default_rng(n)
    params = {
        "a": jnp.array(0.7),
        "b": jnp.array([9.0, 0.4]),
        "c": jnp.array(rng.normal(size=width)),
    }
    return params, {"x": jnp.array(rng.uniform(0.1, 3, n)), "y": jnp.array(rng.normal(size=n))}


def assert_close(found, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-10), found, expected
    )


@pytest.mark.parametrize(("n", "width"), [(1, 2), (7, 30), (70_001, 2), (10_007, 30)])
@pytest.mark.slow_after(2)
def test_every_form_of_the_sum_matches_the_plain_one(n, width):
    params, rows = problem(n, width)
    expected = jax.jit(jax.value_and_grad(plain, (0, 1)))(params, rows)
    assert_close(
        jax.jit(jax.value_and_grad(sum_observations, (1, 2)), static_argnums=0)(term, params, rows),
        expected,
    )
    use_fast_math = dataclasses.replace(
        jax.jit(hoist)(Sum.of(term, params, rows)), reassociates=True
    )
    assert_close(jax.jit(Sum.__call__)(use_fast_math, params), expected[0])
    assert_close(jax.jit(jax.grad(Sum.__call__, 1))(use_fast_math, params), expected[1][0])


@pytest.mark.slow
def test_second_derivatives_and_closures():
    params, rows = problem(3000, 2)

    def scaled(total):
        return lambda p, factor: total(lambda p, row: term(p, row) * factor**2, p, rows)

    expected = jax.jit(jax.hessian(lambda p, factor: plain(p, rows) * factor**2, (0, 1)))(
        params, 1.5
    )
    assert_close(jax.jit(jax.hessian(scaled(sum_observations), (0, 1)))(params, 1.5), expected)
    twice_reversed = jax.jacrev(jax.grad(scaled(sum_observations), (0, 1)), (0, 1))
    assert_close(jax.jit(twice_reversed)(params, 1.5), expected)


def test_hoisting_leaves_no_fixed_work_in_the_loop():
    def regression(p, row):
        return -((row["y"] - p * jnp.cos(row["x"]) - p * row["x"] ** 2) ** 2) + jnp.log(row["x"])

    rows = problem(50, 1)[1]
    total = hoist(Sum.of(regression, 2.0, rows))
    steps, _ = total.program.graph.plan(total.addends, total.columns)
    assert not {"cos", "log"} & {step.name for step in steps}
    assert len(total.columns) == 3  # x, y and cos(x); x ** 2 is cheaper to compute than to read.
    assert_close(total(0.3), jax.vmap(regression, (None, 0))(0.3, rows).sum())


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda p, x: jnp.sin(p * x) + 3 * jnp.cos(p * x), np.linspace(-40, 40, 1001)),
        (lambda p, x: x**p, [0.0, 1e-30, 0.5, 1.0, 7.0, -2.0, np.inf, np.nan]),
        (lambda p, x: 1 / (p * x), [0.0, -3.0, 1e200, np.inf]),
    ],
)
@pytest.mark.parametrize("p", [-2.0, 0.5, 3.0])
def test_cheaper_forms_agree_with_the_originals(function, values, p):
    cheaper = rewrite(TracedFunction.trace(function, p, 1.0), p, 1.0)
    found, expected = (jax.vmap(f, (None, 0))(p, jnp.array(values)) for f in (cheaper, function))
    np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-13)


def test_programs_are_equal_exactly_when_they_compute_the_same():
    def graph(constant, steps=3):
        def function(p, x):
            return jax.nn.relu(
                jax.lax.fori_loop(0, steps, lambda _, value: value * constant + x, p)
            )

        return TracedFunction.trace(function, 1.0, 1.0).graph

    assert graph(2.0) == graph(2.0)
    assert hash(graph(2.0)) == hash(graph(2.0))
    assert graph(2.0) != graph(2.0 + 1e-15)
    assert graph(2.0) != graph(2.0, steps=4)


@pytest.mark.parametrize(
    ("function", "affine"),
    [
        (lambda p, x: p[0] + p[1] * jnp.sin(x) / 3, True),
        (lambda p, x: jnp.where(x > 0, p.sum(), jnp.array([x, 1]) @ p), True),
        (lambda p, x: p[0] * p[1], False),
        (lambda p, x: x / p[0], False),
        (lambda p, x: jnp.where(x > p[0], 1.0, 0.0), False),
        (lambda p, x: p[0].astype(int) * x, False),
        (lambda p, x: jnp.abs(p[0]), False),
    ],
)
def test_affine_functions_are_recognised(function, affine):
    assert TracedFunction.trace(function, jnp.ones(2), 1.0).is_affine() == affine
