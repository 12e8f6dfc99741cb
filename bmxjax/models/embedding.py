"""A combination as the likelihood inside a user's own NumPyro model."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro
from jaxtyping import Array
from numpyro import distributions as dist

from bmxjax.models.data.validation import as_numbers
from bmxjax.models.model import Model
from bmxjax.models.priors.prior import Params, Prior


def add_sites(
    prior: Prior, params: Params, name: str, log_likelihood: Callable[[Params], Array]
) -> Params:
    """Sample the parameters that `params` lacks, and add the log likelihood as a factor."""
    with numpyro.handlers.trace() as sites:
        for parameter in prior.names:
            if parameter not in params:
                distribution = prior.conditional(parameter, params, masked=True)
                params[parameter] = numpyro.sample(parameter, distribution.to_event())
        numpyro.factor(name, log_likelihood(params))
    if plates := [plate.name for site in sites.values() for plate in site["cond_indep_stack"]]:
        raise ValueError(
            f"observe is inside the plate {plates[0]!r}, which would count all the data once for "
            "each of its members. Call it outside; a model's function can index a parameter by a "
            "column of x."
        )
    return params


def declare_parameters(
    named: Mapping[str, Model], shared: Prior, known: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[list[Model], Prior]:
    """Declare the `given` parameters that are not `known`. Only these priors' shapes matter."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"params must be a dict of parameters; got {type(given).__name__}. The call is "
            "observe(data, params)."
        )
    new = {
        name: dist.Normal().expand(jnp.shape(as_numbers(value, f"params[{name!r}]")))
        for name, value in given.items()
        if name not in known
    }
    models = [copy.copy(model) for model in named.values()]
    for name, model in zip(named, models):
        full_names = [full for full in new if full.startswith(f"{name}.")]
        priors = {full.removeprefix(f"{name}."): new.pop(full) for full in full_names}
        model.prior = Prior.joined([model.prior, Prior.of(priors)])
    return models, Prior.joined([shared, Prior.of(new)])
