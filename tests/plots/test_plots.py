"""What is drawn is the numbers."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from matplotlib.path import Path
from scipy import stats

import bmxjax as bmx
from bmxjax import plots
from bmxjax.plots import canvas

RNG = np.random.default_rng(2)
X, GRID = np.linspace(0, 1, 10), np.array([1.5, -0.5, 0.5])
DATA = bmx.Data(X, 1 + 0.6 * X + 0.3 * RNG.normal(size=10), 0.3)
MODELS = {
    "flat": bmx.Model(lambda x, p: p["a"], lambda x, p: 0.01 + x**2 / 10),
    "sloped": bmx.Model(lambda x, p: p["a"] + p["b"] * x, 0.02, prior={"b": dist.Normal(0, 1)}),
}
PRIOR = {"a": dist.Normal(0, 1)}


@pytest.fixture(autouse=True)
def render_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")


@pytest.fixture(scope="module")
def bma():
    return bmx.fit(bmx.Average(MODELS, PRIOR, probabilities={"flat": 3, "sloped": 1}), DATA)


@pytest.fixture(scope="module")
def bmm():
    return bmx.fit(bmx.Fusion(MODELS, PRIOR), DATA)


@pytest.fixture(scope="module")
def selection():
    matrix = np.random.default_rng(0).normal(size=(50, 5))
    return bmx.select(matrix[:, :4], matrix[:, 2] + 0.25 * matrix[:, 1] + matrix[:, 4])


def drawn(ax):
    return canvas.legend_entries([ax])


def area(line):
    return np.trapezoid(line.get_ydata(), line.get_xdata())


def rows(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.slow
def test_bma_beside_bmm(bma, bmm):
    axes, grid = plots.side_by_side({"BMA": bma, "BMM": bmm}, GRID, levels=0.9), np.sort(GRID)
    a, b = bmm.summary()["mean"]
    sloped = [bma.given("sloped").predict(grid).mean, a + b * grid]
    for ax, posterior, curve in zip(axes, [bma, bmm], sloped):
        prediction, parts = posterior.predict(grid), drawn(ax)
        np.testing.assert_allclose(parts["mean"].get_xydata().T, [grid, prediction.mean])
        np.testing.assert_allclose(parts["sloped"].get_ydata(), curve)
        corners = parts["90% interval"].get_paths()[0].vertices
        edges = [np.unique(corners[corners[:, 0] == x, 1]) for x in grid]
        np.testing.assert_allclose(np.transpose(edges), prediction.interval(0.9))
        bars = np.array(parts["data"].lines[2][0].get_segments())
        np.testing.assert_allclose(bars[:, :, 1].T, [DATA.y - 0.3, DATA.y + 0.3])


def test_a_band_that_diverges_runs_off_the_given_axes():
    x, ax = np.linspace(0.05, 3, 50), plt.subplots()[1]
    fusion = bmx.Fusion({"series": bmx.Model(lambda x, p: x, lambda x, p: 1e-3 / x**10)})
    assert plots.prediction(fusion.predict({}, x), x, ax=ax) is ax
    low, high = ax.get_ylim()
    assert -1 < low < 0.7
    assert 3 < high < 4


def test_one_output_along_one_column():
    x = {"t": X, "u": X**2}
    fusion = bmx.Fusion({"f": bmx.Model(lambda x, p: jnp.array([x["t"], -x["t"]]), 1.0)})
    made, data = fusion.predict({}, x), bmx.Data(x, np.c_[X, 2 * X], 0.1 + X)
    parts = drawn(plots.prediction(made, x, along="u", output=1, data=data))
    np.testing.assert_allclose(parts["mean"].get_xydata().T, [X**2, -X])
    np.testing.assert_allclose(np.array(parts["data"][0].get_data(), float), [X**2, 2 * X])
    with pytest.raises(ValueError, match="choose one with along="):
        plots.prediction(made, x)
    with pytest.raises(ValueError, match="choose one with output="):
        plots.prediction(made, x, along="t")


@pytest.mark.slow
def test_weights_along_x(bmm):
    x, weight = drawn(plots.weights(bmm, GRID))["flat"].get_data()
    np.testing.assert_allclose(weight, 0.02 / (0.03 + x**2 / 10))


def test_a_map_of_weights_keeps_the_holes_of_a_lattice():
    n, z = np.meshgrid(np.arange(1.0, 7), np.arange(1.0, 5))
    x = {"N": n[n >= z], "Z": z[n >= z]}
    fusion = bmx.Fusion({k: bmx.Model(lambda x, p: 0.0, lambda x, p, k=k: x[k]) for k in "NZ"})
    axes = plots.weight_map(fusion.predict({}, x), x, along=("N", "Z"))
    cells = axes[0].collections[0].get_array().filled(np.nan)
    np.testing.assert_allclose(cells, np.where(n >= z, z / (n + z), np.nan))


def test_marginals_are_the_densities_given_existence(bma):
    axes = plots.marginals(bma, truth={"sloped.b": 0.6})
    x, density = axes[0].lines[0].get_data()
    expected = sum(
        weight * stats.norm.pdf(x, *bma.given(name).summary().loc["a", ["mean", "sd"]])
        for name, weight in bma.model_probabilities.items()
    )
    np.testing.assert_allclose(density, expected, atol=1e-3)
    assert area(axes[1].lines[0]) == pytest.approx(1, abs=1e-3)
    assert drawn(axes[1])["truth"].get_xdata()[0] == 0.6


def test_a_sampled_marginal_is_the_histogram_of_its_draws():
    posterior = bmx.fit(bmx.Fusion({"f": bmx.Model(lambda x, p: x)}, {"u": dist.Uniform()}), DATA)
    x, density = plots.marginals(posterior)[0].lines[0].get_data()
    counts = np.histogram(posterior.draws["u"], x[::2])[0]
    np.testing.assert_allclose(density[1:-1:2], counts / 4000 / np.diff(x[::2]))


def test_contours_hold_their_shares_of_the_draws(bmm):
    points = np.column_stack([each.ravel() for each in bmm.draws.values()])
    paths = plots.pairs(bmm)[1, 0].collections[-1].get_paths()
    shares = [Path(max(p.to_polygons(), key=len)).contains_points(points).mean() for p in paths]
    np.testing.assert_allclose(shares, [0.95, 0.68], atol=0.01)


def test_traces_are_one_models_own_chains(bma):
    (ax,) = plots.traces(bma, "a")
    chains = [line.get_ydata() for line in ax.lines]
    np.testing.assert_equal(np.array(chains), bma.given(bma.best_model).draws["a"])


def test_bars_are_the_probabilities_in_order(bma, selection):
    for ax, values in [
        (plots.inclusion_probabilities(selection), selection.inclusion_probabilities),
        (plots.model_probabilities(bma), bma.model_probabilities),
    ]:
        widths = [bar.get_width() for bar in ax.patches]
        assert list(zip(rows(ax), widths)) == sorted(values.items(), key=lambda pair: -pair[1])
    assert dict(zip(rows(ax), drawn(ax)["prior"].get_xdata())) == {"flat": 0.75, "sloped": 0.25}


@pytest.mark.slow
def test_top_models_and_coefficients(selection):
    ax, top = plots.top_models(selection, count=6), selection.top_models(6)
    mesh = ax.collections[0]
    members = [set(np.array(rows(ax))[column == 1]) for column in mesh.get_array().T]
    assert members == [*map(set, top["terms"])]
    np.testing.assert_allclose(np.diff(mesh.get_coordinates()[0, :, 0]), top["probability"])
    ax = plots.coefficients(selection, level=0.8)
    table = selection.summary(0.8).loc[rows(ax)]
    np.testing.assert_allclose(ax.lines[0].get_xdata(), table["mean"])
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, table[["low", "high"]])


def test_spike_and_slab_share_the_probability(selection):
    mean, _, inclusion = selection.coefficients.loc["x1"]
    assert 0.1 < inclusion < 0.9
    ax = plots.spike_and_slab(selection, "x1", prior=True)
    slab = drawn(ax)[f"slab: {inclusion:.4g}"]
    x, density = slab.get_data()
    assert area(slab) == pytest.approx(inclusion, rel=1e-3)
    assert np.trapezoid(x * density, x) == pytest.approx(mean, rel=0.01)
    spikes = [line.get_ydata()[0] for line in ax.figure.axes[1].lines]
    np.testing.assert_allclose(spikes, [1 - inclusion, 0.5])


def test_calibration_is_the_coverage_of_each_interval():
    x, y = np.zeros(200), RNG.normal(0, 2, 200)
    made = bmx.Fusion({"f": bmx.Model(lambda x, p: x, 1.0)}).predict({}, x)
    levels, shares = drawn(plots.calibration({"narrow": made}, y))["narrow"].get_data()
    inside = np.abs(y) < stats.norm.ppf((1 + levels[:, None]) / 2)
    np.testing.assert_allclose(shares, inside.mean(axis=1))


def test_uniform_ranks_are_flat_even_in_unequal_bins():
    uniform = np.tile(np.arange(11), 20)
    even, piled = plots.ranks(np.c_[uniform, 0 * uniform], 10, bins=4)
    np.testing.assert_allclose(even.patches[1].get_data().values, 1)
    np.testing.assert_allclose(piled.patches[1].get_data().values, [11 / 3, 0, 0, 0])
    with pytest.raises(ValueError, match="from 0 to draws, which is 9"):
        plots.ranks(uniform, 9)


def test_names_are_text_and_many_models_are_grouped():
    names = ["_hidden", r"$\nonsense{$", *(f"{'long ' * 5}{k}{' name' * 5}" for k in range(7))]
    models = {name: bmx.Model(lambda x, p: x, 1.0 + k) for k, name in enumerate(names)}
    ax = plots.weights(bmx.Fusion(models).predict({}, X), X)
    shown = [each.get_text() for each in ax.legend().get_texts()]
    assert shown == ["\u200b_hidden", r"\$\nonsense{\$", *names[2:7], "2 more"]
    assert len(ax.lines) == 9
    with plt.rc_context({"text.usetex": True}):
        assert canvas.text("a_1 <5%") == r"a\_1 \textless{}5\%"


def test_bad_input(bma, bmm, selection):
    for call, message in [
        (lambda: plots.prediction(selection), "must be a Posterior or a Stack or a Prediction"),
        (lambda: plots.prediction(bmm.predict(GRID), X), "x has 10 rows"),
        (lambda: plots.prediction(bmm, GRID, models=["slope"]), "Did you mean 'sloped'"),
        (lambda: plots.marginals(bma, ["c"]), "no parameter named 'c'"),
        (lambda: plots.marginals(bma, ax=plt.gca()), "needs 2 matplotlib Axes"),
        (lambda: plots.model_probabilities(bmm), "belongs to an Average"),
        (lambda: plots.spike_and_slab(selection, "x9"), "no column named 'x9'"),
        (lambda: plots.weight_map(bmm), "along must be a pair"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
