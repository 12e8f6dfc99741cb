"""Run a NumPyro `model(x, y)`, and read its priors and its observations from the sites."""

import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions.distribution import COERCIONS
from numpyro.primitives import Messenger

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.models.data.inputs import Inputs, get_numeric_columns
from bmxjax.models.priors.distributions import (
    WRAPPERS,
    bijection,
    compute_log_densities,
    free_shape,
)
from bmxjax.models.priors.packed import Packed
from bmxjax.models.priors.prior import ConditionalPrior, Params, Prior

Site = dict[str, Any]
Sites = dict[str, Site]

# A larger deterministic site, such as the mean of every row, would swamp the draws.
MAX_DERIVED = 1000


def run(model: Callable[..., Any], x: Any, y: Array, values: Params | Callable) -> Sites:
    """Return the sites, with the latent ones set to `values`, or to `values(site)`."""
    if isinstance(x, OrderedDict):
        x = jax.tree.map(jnp.asarray, get_numeric_columns(x))
    fixed = handlers.substitute(model, **{"substitute_fn" if callable(values) else "data": values})
    # Under a trace, work on concrete data stays concrete, so that int(x.max()) can size a plate.
    with _suppress_validation_errors(), jax.ensure_compile_time_eval():
        traced = handlers.trace(handlers.seed(fixed, 0))
        return traced.get_trace(x, y=y) if _takes_y_by_name(model) else traced.get_trace(x, y)


@contextmanager
def _suppress_validation_errors() -> Iterator[None]:
    """Let a model run on trial values that are out of range.

    Turning NumPyro's validation off would also remove the support masks from `log_prob`.
    """

    def construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kind.__new__ is not object.__new__:
            return None
        node: Any = object.__new__(kind)
        node.validate_args = lambda strict=True: None
        node.__init__(*args, **kwargs)
        del node.validate_args
        return node

    COERCIONS.append(construct)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Out-of-support values")
            yield
    finally:
        COERCIONS.remove(construct)


def _takes_y_by_name(model: Callable[..., Any]) -> bool:
    """Once `partial` binds an argument before y, or one has a default, y is not the second."""
    while isinstance(model, Messenger):
        model = model.fn
    after_x = list(inspect.signature(model).parameters.values())[1:]
    return any(
        parameter.name == "y" and parameter.kind != parameter.POSITIONAL_ONLY
        for parameter in after_x
    )


def explore(model: Callable[..., Any], x: Any, y: Array, seed: int) -> Sites:
    """Return the sites at a point near the middle of the supports, or raise what cannot work."""
    rng = np.random.default_rng(seed)

    def inside(site: Site) -> Array | None:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if site["fn"].support.is_discrete:
            raise ValueError(
                f"The site {site['name']!r} is discrete and not observed. If it is the response, "
                "give it obs=y. Otherwise sum it out, as dist.MixtureSameFamily does, or declare "
                "one model for each value."
            )
        prior = distribution(site)
        return bijection(prior)(jnp.asarray(rng.uniform(-1, 1, free_shape(prior))))

    sites = run(model, x, y, inside)
    for name, site in sites.items():
        _require_supported(name, site)
    return sites


def latent(sites: Sites) -> Sites:
    return {k: s for k, s in sites.items() if s["type"] == "sample" and not s["is_observed"]}


def observed(sites: Sites) -> Sites:
    """Return the sites with `obs=`, and the factors."""
    return {k: s for k, s in sites.items() if s["type"] == "sample" and s["is_observed"]}


def values_of(sites: Sites) -> Params:
    return {name: site["value"] for name, site in latent(sites).items()}


def distribution(site: Site) -> dist.Distribution:
    shape = site["kwargs"].get("sample_shape", ())
    return site["fn"].expand_by(shape) if shape else site["fn"]


def bare(site: Site) -> dist.Distribution:
    """Return a site's distribution without the wrappers of `to_event`, plates and masks."""
    inner = site["fn"]
    while type(inner) in WRAPPERS:
        inner = inner.base_dist
    return inner


def is_factor(site: Site) -> bool:
    return isinstance(bare(site), dist.Unit)


def log_terms(site: Site) -> Array:
    """Return an observed site's terms of the log density, which are -inf outside the support."""
    whole = Packed.of(site["fn"]).unpack(masked=False)
    with _suppress_validation_errors():
        terms = compute_log_densities(whole, site["value"])
    if site["scale"] is None:
        return terms
    # The scale has batch axes, and the terms also have those that `to_event` reinterpreted.
    scale, event_rank = jnp.asarray(site["scale"]), whole.event_dim - bare(site).event_dim
    return terms * scale.reshape(*scale.shape, *[1] * event_rank)


def read_prior(model: Callable[..., Any], x: Inputs, y: Array, sites: Sites) -> Prior:
    """Return the prior of the latent `sites`, with links for those that follow others."""
    params = values_of(sites)
    derived = [
        name
        for name, site in sites.items()
        if site["type"] == "deterministic"
        and isinstance(site["value"], Array)
        and 0 < site["value"].size <= MAX_DERIVED
    ]

    def results(params: Params, _: None) -> dict[str, Any]:
        found = run(model, x, y, params)
        priors = {name: Packed.of(distribution(found[name])) for name in params}
        return priors | {name: jnp.asarray(found[name]["value"], float) for name in derived}

    everything = TracedFunction.trace(results, params, None)

    def link(name: str) -> ConditionalPrior:
        program = TracedFunction.trace(lambda p, _: everything(p, None)[name], params, None)
        read = sorted(path[0].key for path in program.inputs(Source.PARAMETERS))
        return ConditionalPrior(name, tuple(zip(read, read)), program)

    links, names = [*map(link, params)], list(params)
    for index, child in enumerate(links):
        if not child.parents <= set(names[:index]):
            raise ValueError(
                f"The prior of {child.name!r} depends on its own values, as that of a site inside "
                "scan does. Sample the steps beforehand in a plate, and add them up; or use "
                "dist.GaussianRandomWalk."
            )
    plain = Prior.of({name: distribution(sites[name]) for name in names})
    return Prior(
        plain.names,
        plain.packed,
        tuple(link for link in links if link.parents),
        tuple(child for child in map(link, derived) if child.parents),
    )


def _require_supported(name: str, site: Site) -> None:
    if site["type"] in ("param", "mutable"):
        raise ValueError(
            f"The site {name!r} comes from numpyro.{site['type']}, and has no prior. Use "
            "numpyro.sample, or write a fixed value into the model."
        )
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"The plate {name!r} takes a subsample, but the evidence needs every row. Remove "
            "subsample_size."
        )
    is_latent = site["type"] == "sample" and not site["is_observed"]
    if is_latent and site["scale"] is not None and np.any(site["scale"] != 1):
        raise ValueError(
            f"The prior of {name!r} is scaled, so it is not normalised, which leaves the evidence "
            "arbitrary. Put only observed sites inside handlers.scale."
        )
