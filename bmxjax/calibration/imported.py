"""Draw y from a NumPyro model that runs on all the rows at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.models.data.dataset import Data
from bmxjax.models.imported import sites
from bmxjax.models.imported.numpyro_model import is_plain
from bmxjax.models.model import NumPyroModel
from bmxjax.models.priors.packed import Packed
from bmxjax.models.priors.prior import Params


def draw_whole(
    keys: PRNGKeyArray,
    model: NumPyroModel,
    likelihood: WholeLikelihood,
    draws: Params,
    design: Data,
) -> Float[np.ndarray, "count n *shape"]:
    """Return a draw from the site that observes y, for each key. `draws` go by full names."""
    name = likelihood.name
    site_draws = {bare: draws[f"{name}.{bare}"] for bare in model.prior.names}
    first = {bare: values[0] for bare, values in site_draws.items()}
    site = _response_site(model, name, first, design)
    actual = sites.log_terms(sites.run(model.function, design.x, design.y, first)[site]).sum()
    expected = likelihood.program({k: values[0] for k, values in draws.items()}, None)[0]
    if np.isfinite(expected) and not np.isclose(actual, expected, rtol=1e-4):
        raise ValueError(
            f"Model {name!r} has changed since the fit: its log likelihood was {expected:.8g}, and "
            f"is now {actual:.8g}. Restore the variables that it reads, or fit again."
        )

    def draw(pair: tuple[PRNGKeyArray, Params]) -> Array:
        found = sites.bare(sites.run(model.function, design.x, design.y, pair[1])[site])
        return found.expand(design.y.shape[: design.y.ndim - found.event_dim]).sample(pair[0])

    return np.asarray(jax.lax.map(draw, (keys, site_draws)))


def _response_site(model: NumPyroModel, name: str, params: Params, design: Data) -> str:
    """Return the site whose distribution is the whole likelihood, or raise if there is none."""
    observed = sites.observed(sites.run(model.function, design.x, design.y, params))
    label, site = next(iter(observed.items()))
    if len(observed) > 1:
        reason = f"it has the observed sites or factors {list(observed)}"
    elif sites.is_factor(site) or not np.array_equal(site["value"], design.y):
        reason = f"its site {label!r} does not observe y itself"
    elif not is_plain(site):
        reason = f"its site {label!r} is masked or scaled"
    else:
        moved = design.y + 1 + jnp.arange(design.y.size).reshape(design.y.shape)
        altered = sites.run(model.function, design.x, moved, params)[label]
        before, after = (jax.tree.leaves(Packed.of(version["fn"])) for version in (site, altered))
        if all(map(np.array_equal, before, after)):
            return label
        reason = f"the distribution at its site {label!r} depends on y"
    raise TypeError(
        f"Model {name!r} cannot be simulated, since {reason}. Observe all of y at one site, with "
        "a distribution that reads only x and the parameters."
    )
