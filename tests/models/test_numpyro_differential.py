"""Every density equals `numpyro.infer.util.log_density`, inside and outside its support."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.distributions import constraints, transforms
from numpyro.distributions.util import lazy_property
from numpyro.infer.util import log_density
from scipy import stats

import bmxjax as bmx

pytestmark = pytest.mark.filterwarnings("ignore:Out-of-support values")
HALVES = dist.Categorical(np.array([0.4, 0.6]))


class Tabulated(dist.Distribution):
    """Its attributes are undeclared, and its code needs their concrete values."""

    support = constraints.real

    def __init__(self, center, widths=(0.5, 2.0)):
        self.center, self.widths, self.power = center, np.array(widths), 2
        super().__init__()

    def sample(self, key, sample_shape=()):
        return self.center + np.prod(self.widths) * jax.random.normal(key, sample_shape)

    def log_prob(self, value):
        assert isinstance(self.power, int)
        return -0.5 * ((value - self.center) / np.prod(self.widths)) ** self.power - 0.9189385332


class Centered(dist.Distribution):
    """It holds a function, which may close over a parameter."""

    support = constraints.real

    def __init__(self, subtract_mean):
        self.subtract_mean, self.scale = subtract_mean, np.float64(3)
        super().__init__()

    @lazy_property
    def scale(self):
        return 1.0

    def log_prob(self, value):
        return dist.Normal(0, self.scale).log_prob(self.subtract_mean(value))


class Shift(transforms.Transform):
    def __init__(self, offset):
        self.offset = offset

    def __call__(self, x):
        return x + self.offset

    def _inverse(self, y):
        return y - self.offset

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.zeros_like(x)

    def tree_flatten(self):
        return (), ((), {})


# Each takes a positive number.
CONTINUOUS = {
    "normal": lambda a: dist.Normal(a, 2),
    "uniform": lambda a: dist.Uniform(0, 2 * a),
    "half-normal": dist.HalfNormal,
    "gamma": lambda a: dist.Gamma(2, a),
    "beta": lambda a: dist.Beta(2, a),
    "log-normal": lambda a: dist.LogNormal(a, 1),
    "pareto": lambda a: dist.Pareto(a / 2, 3),
    "truncated": lambda a: dist.TruncatedNormal(a, 1, low=0.1, high=2),
    "folded": lambda a: dist.FoldedDistribution(dist.Uniform(-0.3, a)),
    "shifted": lambda a: dist.TransformedDistribution(
        dist.Exponential(a), transforms.AffineTransform(0.3, 2)
    ),
    "nested-supports": lambda a: dist.MixtureGeneral(
        HALVES, [dist.Uniform(0, 10), dist.Uniform(0, a)]
    ),
    "mixed-supports": lambda a: dist.MixtureGeneral(
        HALVES, [dist.Normal(), dist.HalfNormal(a)], support=constraints.real
    ),
    "same-family": lambda a: dist.MixtureSameFamily(HALVES, dist.Exponential(a * np.array([1, 3]))),
    "subclass": Tabulated,
    "closure": lambda a: Centered(partial(lambda scale, value: value - scale * a, 2.0)),
    "custom-transform": lambda a: dist.TransformedDistribution(dist.HalfNormal(), Shift(a / 3)),
}
DISCRETE = {
    "poisson": dist.Poisson,
    "binomial": lambda a: dist.Binomial(3, a / 2),
    "categorical": lambda a: dist.Categorical(jnp.stack([a / 2, 0.1, 0.9 - a / 2])),
    "zero-inflated": lambda a: dist.ZeroInflatedDistribution(dist.Binomial(3, a / 2), gate=0.2),
    "count-mixture": lambda a: dist.MixtureGeneral(
        HALVES, [dist.Binomial(9, 0.5), dist.Binomial(1, a / 2)]
    ),
}
REALS, COUNTS = np.array([-0.7, 0.2, 0.45, 0.8, 1.5, 3.0, 12.0]), np.array([-1, 0, 1, 2, 3, 4, 10])


def assert_same_densities(actual, expected):
    """NumPyro leaves a NaN where the formula of a transform fails outside its range."""
    assert_allclose(actual, np.where(np.isnan(expected), -np.inf, expected), rtol=1e-9)


def compute_reference(build, value):
    """Return NumPyro's log density of each value, with its default validation."""

    def model(value):
        numpyro.sample("y", build(0.9), obs=value)

    return jax.jit(jax.vmap(lambda value: log_density(model, (value,), {}, {})[0]))(value)


def test_priors_keep_their_supports_and_attributes():
    for name, build in CONTINUOUS.items():
        with numpyro.validation_enabled(False):
            fusion = bmx.Fusion({"m": bmx.Model(lambda x, p: 0.0)}, {"a": build(0.9)})
            actual = jax.jit(jax.vmap(fusion.log_prior))({"a": REALS})
        assert np.isfinite(actual).any(), name
        assert_same_densities(actual, compute_reference(build, REALS))


@pytest.mark.parametrize(("builders", "y"), [(CONTINUOUS, REALS), (DISCRETE, COUNTS)])
def test_observation_distributions_keep_their_supports(builders, y):
    models = {
        name: bmx.Model.from_distribution(lambda x, p, build=build: build(p["a"]))
        for name, build in builders.items()
    }
    average = bmx.Average(models, {"a": dist.HalfNormal()})
    actual = average.pointwise_log_likelihood({"a": 0.9}, bmx.Data(np.zeros(len(y)), y))
    assert_same_densities(actual, [compute_reference(build, y) for build in builders.values()])


def wrap_in_plate(name, distribution, x, y):
    with numpyro.plate("rows", len(y)):
        numpyro.sample(name, distribution.expand([y.shape[1]]).to_event(1), obs=y)


def scale_rows(name, distribution, x, y):
    with handlers.scale(scale=x["weight"]):
        wrap_in_plate(name, distribution, x, y)


def scale_columns(name, distribution, x, y):
    with handlers.scale(scale=x["weight"]):
        numpyro.sample(name, distribution, obs=y)


def scale_event(name, distribution, x, y):
    with handlers.scale(scale=0.3):
        numpyro.sample(name, distribution.expand(y.shape).to_event(2), obs=y)


def mask_rows(name, distribution, x, y):
    with handlers.mask(mask=x["weight"] < 2.5):
        scale_rows(name, distribution, x, y)


def mask_elements(name, distribution, x, y):
    numpyro.sample(name, distribution.mask(y < 2).to_event(1), obs=y)


def add_as_factor(name, distribution, x, y):
    numpyro.factor(name, jnp.logaddexp(distribution.log_prob(y), -3.0))


def condition_in_scope(name, distribution, x, y):
    with handlers.scope(prefix="inner"), handlers.condition(data={name: y}):
        numpyro.sample(name, distribution.expand(y.shape))


OBSERVERS = [
    *(wrap_in_plate, scale_rows, scale_columns, scale_event),
    *(mask_rows, mask_elements, add_as_factor, condition_in_scope),
]
# The same names recur, so that the quick cases pair each observer with another distribution.
QUICK_CASES = zip(OBSERVERS, ["nested-supports", "uniform", "subclass", "folded"] * 2)
ALL_CASES = [(observe, name) for observe in OBSERVERS for name in CONTINUOUS]


@pytest.mark.parametrize(
    ("observe", "name"),
    [*QUICK_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in ALL_CASES[::7])],
)
@pytest.mark.slow_after(4)
def test_imported_models_keep_their_handlers(observe, name):
    def model(x, y):
        top = numpyro.sample("top", CONTINUOUS["nested-supports"](0.5))
        observe("y", CONTINUOUS[name](numpyro.sample("a", dist.Uniform(0, top))), x, y)

    # The number of rows equals that of columns, so that a wrong axis raises no error.
    inside = np.random.default_rng(0).uniform(0.5, 0.85, (3, 3))
    for y in inside, np.where(np.arange(9).reshape(3, 3) == 7, 11.0, inside):
        data = bmx.Data({"weight": [1.0, 2.0, 3.0]}, y)
        average = bmx.Average({"m": bmx.Model.from_numpyro(model)}).for_data(data)
        for top, a in [(2.0, 0.9), (0.4, 0.3), (0.7, 0.9), (11.0, 0.9)]:
            expected = log_density(model, (data.x, data.y), {}, {"top": top, "a": a})[0]
            assert_same_densities(average.log_density({"m.top": top, "m.a": a}, data), expected)


def test_a_distribution_inside_a_callable_pytree_keeps_its_support():
    def compute_mean(window, x, p):
        return jnp.exp(window.log_prob(x))

    model = bmx.Model(jax.tree_util.Partial(compute_mean, dist.Uniform(0, 2)))
    assert_allclose(bmx.Fusion({"m": model}).predict({}, [1.0, 3.0]).mean, [0.5, 0])


INVALID = {
    "unnormalized": lambda a: dist.Categorical(jnp.stack([1.0, a])),
    "expanded": lambda a: dist.Poisson(-a).expand([1]).to_event(1),
    "zero-inflated": lambda a: dist.ZeroInflatedDistribution(dist.Bernoulli(1 + a), gate=0.5),
    "mixture-weights": lambda a: dist.MixtureSameFamily(
        dist.Categorical(jnp.stack([1.0, a])), dist.Normal(jnp.arange(2.0))
    ),
    "asymmetric": lambda a: dist.MultivariateNormal(jnp.zeros(2), jnp.array([[2, a], [0, 2]])),
}


@pytest.mark.parametrize("build", INVALID.values(), ids=INVALID)
@pytest.mark.slow_after(2)
def test_invalid_arguments_are_rejected_inside_wrappers(build):
    def model(x, y):
        numpyro.factor("constant", 0.0)
        numpyro.sample("y", build(numpyro.sample("a", dist.Uniform())), obs=y)

    with numpyro.validation_enabled(False):
        data = bmx.Data(np.zeros(3), np.ones((3, *build(0.5).shape()), int))
    declared = bmx.Model.from_distribution(lambda x, p: build(p["a"]), {"a": dist.Uniform()})
    with pytest.raises(ValueError, match="out-of-range argument"):
        bmx.fit(bmx.Average({"m": declared}), data)
    imported = bmx.Average({"m": bmx.Model.from_numpyro(model)})
    assert np.isnan(imported.pointwise_log_likelihood({"m.a": 0.5}, data)).all()


@pytest.mark.parametrize("support", [None, constraints.interval(0, 10)])
def test_a_mixture_prior_needs_a_support_that_covers_its_components(support):
    components = [dist.Uniform(0, 1), dist.Uniform(0, 10)]
    prior = {"a": dist.MixtureGeneral(HALVES, components, support=support)}
    average = bmx.Average({"m": bmx.Model(lambda x, p: p["a"])}, prior)
    with nullcontext() if support else pytest.raises(ValueError, match="support= that covers"):
        posterior = bmx.fit(average, bmx.Data([0.0], [3.0], 2.0))
        masses = stats.norm.cdf([1, 10], 3, 2) - stats.norm.cdf(0, 3, 2)
        assert posterior.log_evidence == pytest.approx(np.log(masses @ [0.4, 0.06]), abs=0.04)


def test_a_subclass_of_normal_is_not_solved_as_a_normal(fit):
    class Wide(dist.Normal):
        def sample(self, key, sample_shape=()):
            return 3 * super().sample(key, sample_shape)

        def log_prob(self, value):
            return super().log_prob(value / 3) - np.log(3)

    average = bmx.Average({"m": bmx.Model(lambda x, p: p["a"])}, {"a": Wide()})
    posterior = fit(average, bmx.Data([0.0], [2.0], 4.0))
    assert posterior.log_evidence == pytest.approx(stats.norm.logpdf(2, 0, 5), abs=0.02)


def test_a_masked_observation_may_lie_outside_the_support():
    model = bmx.Model.from_distribution(lambda x, p: dist.Exponential(2.0).mask(x > 0))
    actual = bmx.Average({"m": model}).log_likelihood({}, bmx.Data([1.0, 0.0], [0.5, -99.0]))
    assert actual == pytest.approx(np.log(2) - 1)


def test_a_latent_site_depends_on_the_parameters_in_its_closure():
    def model(x, y):
        rate = numpyro.sample("rate", dist.Normal())
        process = dist.EulerMaruyama(x, lambda value, time: (-rate * value, 0.3), dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(numpyro.sample("path", process), 0.1), obs=y)

    data = bmx.Data(np.linspace(0, 1, 4), np.array([2.0, 1.2, 0.8, 0.4]))
    params = {"rate": 1.5, "path": data.y + 0.05}
    average = bmx.Average({"m": bmx.Model.from_numpyro(model)})
    actual = average.log_density({f"m.{name}": value for name, value in params.items()}, data)
    assert actual == pytest.approx(log_density(model, (data.x, data.y), {}, params)[0])


def test_the_unused_bound_of_a_censored_value_may_lie_outside_the_support():
    model = bmx.Model.from_distribution(
        lambda x, p: dist.IntervalCensoredDistribution(dist.LogNormal(0, 0.5), x > 0, False)
    )
    actual = bmx.Average({"m": model}).log_likelihood({}, bmx.Data([1, 0], [[0, 2.0], [1, 2]]))
    below = stats.lognorm.cdf(2, 0.5)
    assert actual == pytest.approx(np.log(below * (below - 0.5)))


def test_a_mixture_has_a_gradient_outside_the_support_of_a_component():
    def build(x, p):
        components = [dist.Normal(p["a"]), dist.LogNormal(p["a"])]
        return dist.MixtureGeneral(HALVES, components, support=constraints.real)

    average = bmx.Average({"m": bmx.Model.from_distribution(build)}, {"a": dist.Normal()})
    gradient = jax.jit(jax.grad(average.log_likelihood))({"a": 0.5}, bmx.Data([0.0], [-1.0]))
    assert gradient["a"] == pytest.approx(-1.5)
