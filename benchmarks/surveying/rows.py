"""The rows of the survey: what bmxjax runs, beside which peer, and against which answer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import answers
from .problems import NESTED, Linear


class Peer(NamedTuple):
    name: str
    job: tuple
    tenfold: bool = True  # Samplers and R would take too long at ten times the size.


class Row(NamedTuple):
    name: str
    size: int  # 0 for a call that has none.
    unit: str
    job: tuple
    peer: Peer
    measure: str = "time"  # Or "ESS/s", or "1/(MSE s)".
    check: str | None = None  # The answer whose error is shown.
    right: Callable | None = None  # Gives the right answers for a size; by default the peer does.


def numpy(*job):
    return Peer("Floor: NumPy", job)


def numpyro(problem, models=1):
    return Peer("NumPyro", ("jax_peers.nuts", problem, models), False)


def nutpie(problem):
    return Peer("nutpie", ("peers.nutpie", problem), False)


def quadrature(problem):
    return partial(answers.quadrature, problem)


def sampled(name, n, problem, declared=None, method="auto", peer=None):
    job, right = ("ours.fit", declared or problem, method), quadrature(problem)
    peer, right = peer or numpyro(problem), None if problem == "wide" else right
    return Row(f"fit: {name}", n, "rows", job, peer, "ESS/s", "mean", right)


def decays(models):
    name, job = f"fit: Average, {models} nonlinear models", ("ours.fit", f"{models} decays", "auto")
    peer, right = numpyro("decay", models), partial(quadrature("decay"), models=models)
    return Row(name, 100, "rows", job, peer, "ESS/s", "probability", right)


def weighted(name, declared):
    peer = Peer("NumPyro, on our density", ("jax_peers.nuts_on_declaration", declared), False)
    job = "ours.fit", declared, "auto"
    return Row(f"fit: Mixture of {name}", 200, "rows", job, peer, "ESS/s", "mean")


def timed(name, size, unit, job, peer, check=None, right=None):
    return Row(name, size, unit, job, peer, "time", check, right)


def exact(name, n, problem):
    job, peer = ("ours.fit_linear", problem), numpy("peers.linear", problem)
    right = partial(answers.linear, problem)
    return timed(f"fit: Model.linear, {name}", n, "rows", job, peer, "log evidence", right)


def climbed(call, name, n, problem):
    evidence = call == "laplace_evidence"
    peer = Peer("SciPy, one start", ("jax_peers.climb", problem, evidence))
    check = "log evidence" if evidence else "log density"
    right = None if problem == "wide" else quadrature(problem)
    return timed(f"{call}: {name}", n, "rows", (f"ours.{call}", problem), peer, check, right)


def density(name, jitted, peer):
    job, right = ("ours.log_density", jitted), partial(answers.density_at_truth, "saturation")
    return timed(f"log_density: {name}", 50_000, "rows", job, peer, "log density", right)


def predicted(what, check):
    job, peer = ("ours.predict", what), numpy("peers.predict", what)
    return timed(f"predict: {what}", 300, "inputs", job, peer, check, answers.predictive)


def compared(call, check):
    peer = Peer("ArviZ", ("peers.compare",), False)
    return timed(call, 200, "rows", (f"ours.{call}",), peer, check, answers.leave_one_out)


def stored(call, *check):
    peer = Peer("xarray", ("peers.store", call))
    return timed(call, 200, "rows", ("ours.store", call), peer, *check)


def plotted(name, count, size, unit):
    peer = Peer("Floor: bare figures", ("peers.bare_figures", count))
    return timed(f"plots: all {count} of a {name}", size, unit, (f"ours.plot_{name}",), peer)


def enumerated(name, slab, job=None, peer=None):
    job, right = job or ("ours.select_by_enumeration", slab), partial(answers.enumeration, slab)
    peer = peer or Peer("BMS" if slab == "GPrior" else "Floor: BMS, g-prior", ("peers.bms",), False)
    return timed(name, 2**14, "models", job, peer, "probability", right)


def gibbs(slab, family, p, peer, check="probability", right=None):
    name, job = f"select: gibbs, {family}, {slab}, {p} terms", "ours.select_by_gibbs"
    n = 1000 if slab == "GPrior" else 200  # Only the collapsed sampler is cheap in n.
    return Row(name, n, "rows", (job, slab, family, p), peer, "1/(MSE s)", check, right)


def generalised(family):
    right = partial(answers.generalised, family, 15)
    return gibbs("Normal", family, 15, boom(family, 2000, 15), right=right)


def boom(family, steps, p, name="BoomSpikeSlab"):
    return Peer(name, ("peers.boom", family, steps, p), False)


def started(name, code, floor, floor_code):
    peer = Peer(f"Floor: {floor}", ("peers.new_process", floor_code))
    return timed(name, 0, "", ("peers.new_process", code), peer)


SLABS = "GPrior", "ZellnerSiow", "HyperG", "HyperGN", "EmpiricalBayes", "BIC", "Normal"
ONE_FIT = "from surveying.jax_peers import nuts; nuts('saturation', 1, 40, 0)()"

ROWS = [
    started("import bmxjax", "import bmxjax", "import numpyro", "import numpyro"),
    started("README's first example", "README", "one NumPyro fit", ONE_FIT),
    sampled("Fusion, 2 parameters", 200, "saturation"),
    *(
        sampled(f"Fusion, method={method}", 200, "saturation", method=method)
        for method in ("nuts", "smc", "laplace", "vi")
    ),
    sampled("Fusion, large n", 20_000, "saturation", peer=nutpie("saturation")),
    sampled("Fusion, badly conditioned", 200, "ridge"),
    sampled("Fusion, 200 parameters", 1000, "wide"),
    sampled("Fusion, 30 correlated from_columns", 200, "tables"),
    sampled("Fusion, from_numpy", 200, "saturation", "black box"),
    decays(2),
    decays(30),
    sampled("Average, from_distribution", 200, "counts"),
    sampled("Average, from_numpyro", 200, "counts", "numpyro"),
    sampled("Average, covariance kernel", 15, "kernel"),
    exact("30 models", 2000, Linear(tuple(range(1, 31)))),
    exact("200 parameters, badly conditioned", 2000, Linear((199, 200), condition=1e6)),
    exact("correlated data", 200, Linear((2, 3), correlated=True)),
    sampled("Mixture of densities, own weights", 200, "handover"),
    weighted("densities, Switch", "switch"),
    weighted("means, Constant, 30 models", "constant"),
    weighted("means, Softmax", "softmax"),
    weighted("means, GaussianProcess, simplex", "simplex process"),
    Row(
        "fit_batch: 50 rows each",
        40,
        "data sets",
        ("ours.fit_batch", 50),
        Peer("NumPyro, vmapped", ("jax_peers.nuts_batch", 50), False),
        "ESS/s",
        "mean",
        lambda _: answers.quadrature("saturation", 50),
    ),
    timed(
        "log_evidence",
        200,
        "rows",
        ("ours.log_evidence",),
        Peer("Floor: importance sampling", ("jax_peers.importance_sampling",)),
        "log evidence",
        quadrature("saturation"),
    ),
    climbed("laplace_evidence", "2 parameters", 2000, "saturation"),
    climbed("optimize", "badly conditioned", 200, "ridge"),
    climbed("optimize", "200 parameters", 1000, "wide"),
    density("not jitted", False, numpy("peers.log_density")),
    density("jitted, with gradient", True, Peer("Floor: JAX by hand", ("jax_peers.log_density",))),
    predicted("mean and sd", "prediction"),
    predicted("interval", "quantile"),
    predicted("score", "log score"),
    timed(
        "summary",
        1000,
        "draws",
        ("ours.summary",),
        Peer("ArviZ", ("peers.summary",)),
        "mean",
        lambda _: answers.quadrature("saturation", 200),
    ),
    timed(
        "draws: Average, with its exact fit",
        1000,
        "draws",
        ("ours.average_draws",),
        numpy("peers.average_draws"),
        "coefficient",
        lambda _: answers.linear(NESTED, 200),
    ),
    compared("compare", "elpd"),
    compared("stack", "weight"),
    timed("simulate", 500, "rows", ("ours.simulate",), numpy("peers.simulate")),
    stored("save"),
    stored("load", "log evidence", partial(answers.linear, NESTED)),
    stored("to_arviz"),
    plotted("posterior", 10, 100, "rows"),
    plotted("selection", 4, 2**10, "models"),
    *(enumerated(f"select: enumerate, {slab}", slab) for slab in SLABS),
    enumerated("select: formula", "GPrior", ("ours.select_by_formula",)),
    timed(
        "select: many responses",
        500,
        "responses",
        ("ours.select_many",),
        Peer("BMS, in a loop", ("peers.bms_loop",), False),
        "probability",
        answers.first_response,
    ),
    gibbs("GPrior", "gaussian", 60, boom("gaussian", 5000, 60)),
    gibbs("StudentT", "gaussian", 15, Peer("NumPyro", ("peers.discrete_hmc_gibbs", 15), False)),
    *map(generalised, ("bernoulli", "binomial", "poisson")),
    gibbs("Normal", "negative_binomial", 15, boom("poisson", 2000, 15, "Floor: Poisson"), None),
    enumerated(
        "inclusion_probabilities: jitted",
        "GPrior",
        ("ours.inclusion_probabilities",),
        numpy("peers.enumeration")._replace(tenfold=False),
    ),
    timed(
        "Selection.draws",
        128,
        "draws",
        ("ours.selection_draws",),
        numpy("peers.selection_draws"),
        "coefficient",
        answers.selected,
    ),
    timed(
        "Selection.predict",
        1000,
        "inputs",
        ("ours.selection_predict",),
        numpy("peers.selection_predict"),
        "prediction",
        answers.selected,
    ),
]
