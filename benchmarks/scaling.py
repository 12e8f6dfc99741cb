"""Nanoseconds per observation for the log density and its gradient, from n = 1e3 to 1e8.

It saves the plot as scaling.png in the working directory.
"""

from harness import call_in_new_process, describe_machine, median_times, print_table
from memory import simulate_in_pieces
from problems import PROBLEMS, SIGMA, bmx_combination, simulate

SIZES = [10**power for power in range(3, 9)]


def kernel(name, n):
    """Return a call of the gradient as `fit` compiles it, and the bytes that it reads."""
    import jax
    import jax.numpy as jnp

    import bmxjax as bmx
    from bmxjax.inference.engine.evaluation import compile_for_problem
    from bmxjax.inference.engine.problem import Problem

    problem = PROBLEMS[name]
    fusion = bmx_combination(problem)
    data = bmx.Data(*(simulate_in_pieces if n > 10**5 else simulate)(problem, n), SIGMA)
    likelihood = fusion.likelihoods(data, jnp.result_type(float))[0]
    target = Problem.build(fusion.prior, likelihood, data, use_fast_math=True, mask_gradients=False)
    position = fusion.prior.unconstrain({k: jnp.array(v) for k, v in problem.truth.items()})
    repeats = max(2, min(2000, 10**7 // n)) if jax.default_backend() == "cpu" else 20

    # NUTS calls it in a compiled loop, each time at a position that depends on the last.
    @compile_for_problem
    def steps(target, position):
        def step(_, position):
            value, gradient = jax.value_and_grad(target)(position)
            return position + 1e-30 * (gradient + value)

        return jax.lax.fori_loop(0, repeats, step, position)

    seconds = median_times([lambda: jax.block_until_ready(steps(target, position))], 9)[0]
    return seconds / repeats, sum(c.nbytes for c in target.log_likelihood.columns.values())


def main():
    import matplotlib.pyplot as plt

    print(describe_machine())
    times = {
        name: [call_in_new_process(kernel, name, n)[0] / n * 1e9 for n in SIZES]
        for name in list(PROBLEMS)[:2]
    }
    print_table(
        {"problem": k, **{f"n = {n:,}": t for n, t in zip(SIZES, v)}} for k, v in times.items()
    )
    figure, axes = plt.subplots(figsize=(5.5, 3.2), layout="constrained")
    for name, values in times.items():
        axes.semilogx(SIZES, values, "o-", label=name)
    axes.set(xlabel="observations", ylabel="ns per observation", ylim=(0, None))
    axes.legend(title="value and gradient", frameon=False)
    figure.savefig("scaling.png", dpi=110)


if __name__ == "__main__":
    main()
