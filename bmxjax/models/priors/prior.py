"""Named parameters, their priors, and their map to unconstrained space."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro import distributions as dist

from bmxjax._compiler.precision import use_full_precision
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.models.data.validation import as_numbers, unknown_name
from bmxjax.models.priors.distributions import (
    bijection,
    compute_log_prob,
    find_declaration_error,
    free_shape,
    get_location_scale,
    has_location_scale,
    has_valid_arguments,
    supported_log_density,
)
from bmxjax.models.priors.packed import Packed

Params = dict[str, Any]  # JAX or NumPy arrays, by name.


def list_aliases(names: Iterable[str]) -> dict[str, str]:
    """Return names by position, under which models of one form share compiled code."""
    return {name: f"\0{index:04}" for index, name in enumerate(names)}


def anonymize_keys(params: Params, names: Iterable[str]) -> Params:
    """Return `params` with the aliases of `names` as keys; other keys stay as they are."""
    aliases = list_aliases(names)
    return {aliases.get(name, name): value for name, value in params.items()}


class ConditionalPrior(eqx.Module):
    """A function of earlier parameters. `inputs` pairs the program's name for each with its own."""

    name: str = eqx.field(static=True)
    inputs: tuple[tuple[str, str], ...] = eqx.field(static=True)
    program: TracedFunction

    @property
    def parents(self) -> set[str]:
        return {name for _, name in self.inputs}

    def __call__(self, params: Params) -> Any:
        return self.program({inner: params[name] for inner, name in self.inputs}, None)

    def rename(self, convert: Callable[[str], str]) -> ConditionalPrior:
        inputs = tuple((inner, convert(name)) for inner, name in self.inputs)
        return ConditionalPrior(convert(self.name), inputs, self.program)


class Prior(eqx.Module):
    """One NumPyro distribution for each parameter, in the order given.

    In a hierarchy, one of the `links` gives a parameter's distribution from the earlier ones, and
    its entry in `packed` shows only the shape and the kind of support. `derived` values are
    functions of the parameters that are reported beside them. If it `is_noncentered`, a linked
    parameter's position is in the standard units of its distribution, which removes a funnel.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    packed: tuple[Packed, ...]
    links: tuple[ConditionalPrior, ...] = ()
    derived: tuple[ConditionalPrior, ...] = ()
    is_noncentered: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, prior: Mapping[str, dist.Distribution] | None) -> Prior:
        prior = {} if prior is None else prior
        if not isinstance(prior, Mapping) or not all(isinstance(name, str) for name in prior):
            raise TypeError(
                f"prior must be a dict from names to distributions, such as "
                f"{{'a': dist.Normal(0, 1)}}; got {type(prior).__name__}."
            )
        return cls(tuple(prior), tuple(_pack_prior(name, prior[name]) for name in prior))

    @classmethod
    def joined(cls, priors: Sequence[Prior]) -> Prior:
        parts = [(prior.names, prior.packed, prior.links, prior.derived) for prior in priors]
        names, packed, links, derived = (sum(field, ()) for field in zip(*parts))
        return cls(names, packed, links, derived)

    def prefixed(self, prefix: str) -> Prior:
        return self._rename(prefix.__add__)

    def anonymous(self) -> Prior:
        """Return it with the names of `list_aliases`, and no derived values."""
        return replace(self, derived=())._rename(list_aliases(self.names).__getitem__)

    def _rename(self, convert: Callable[[str], str]) -> Prior:
        links, derived = (tuple(k.rename(convert) for k in ks) for ks in (self.links, self.derived))
        return replace(self, names=tuple(map(convert, self.names)), links=links, derived=derived)

    @property
    def distributions(self) -> list[dist.Distribution]:
        return [packed.unpack() for packed in self.packed]

    def items(self) -> Iterable[tuple[str, dist.Distribution]]:
        return zip(self.names, self.distributions)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the parameters, and of the derived values."""
        derived = {link.name: link.program.shape for link in self.derived}
        return {name: packed.shape for name, packed in zip(self.names, self.packed)} | derived

    @property
    def linked(self) -> set[str]:
        """The parameters that have a link, or that a link or a derived value reads."""
        parents = (link.parents for link in (*self.links, *self.derived))
        return {link.name for link in self.links}.union(*parents)

    @property
    def group_effects(self) -> list[str]:
        """The parameters with a location and a scale, of which at least one follows others."""
        linked = {link.name for link in self.links}
        return [name for name, d in self.items() if name in linked and has_location_scale(d)]

    def conditional(self, name: str, params: Params, masked: bool = False) -> dist.Distribution:
        """Return a parameter's distribution, given the earlier ones. See `Packed.unpack`."""
        for link in self.links:
            if link.name == name:
                return link(params).unpack(masked=masked)
        return self.packed[self.names.index(name)].unpack(masked=masked)

    def derive(self, draws: Params) -> dict[str, Float[np.ndarray, "chain draw *shape"]]:
        """Return the derived values for draws of shape (chain, draw, ...)."""
        return {link.name: np.array(_over_draws(link, draws)) for link in self.derived}

    def subset(self, names: Iterable[str]) -> Prior:
        requested = set(names)
        kept = {name: packed for name, packed in zip(self.names, self.packed) if name in requested}
        links = tuple(link for link in self.links if link.name in kept)
        derived = tuple(link for link in self.derived if link.parents <= kept.keys())
        return Prior(tuple(kept), tuple(kept.values()), links, derived, self.is_noncentered)

    def require_valid(self) -> None:
        """Raise if a prior has an argument out of range, or mass outside its own support."""
        linked = {link.name for link in self.links}
        for name, distribution in self.items():
            if name not in linked and (problem := find_declaration_error(distribution)):
                raise ValueError(f"The prior of {name!r} {problem}")

    def accept(self, params: Mapping[str, Any], label: str, complete: bool = True) -> Params:
        """Return users' parameter values as arrays, after checking their names and shapes."""
        if not isinstance(params, Mapping):
            raise TypeError(f"{label} must be a dict of parameters; got {type(params).__name__}.")
        shapes, accepted = self.shapes, {}
        for name, value in params.items():
            if name not in shapes:
                raise ValueError(f"In {label}: {unknown_name(name, 'parameter', shapes)}")
            weak = isinstance(value, int | float) and not isinstance(value, np.generic)
            accepted[name] = value if weak else as_numbers(value, f"{label}[{name!r}]")
            if jnp.shape(accepted[name]) != shapes[name]:
                raise ValueError(
                    f"{label}[{name!r}] has shape {jnp.shape(accepted[name])}, but its prior has "
                    f"shape {shapes[name]}. Use jax.vmap for a batch of parameters."
                )
        if complete and (missing := [name for name in self.names if name not in params]):
            raise ValueError(f"{label} lacks {missing}; give a value for every parameter.")
        return {name: value for name, value in accepted.items() if name in self.names}

    def log_density(self, params: Params, dtype: DTypeLike) -> Float[Array, ""]:
        """Return the log prior density, which is -inf outside the support."""
        total, prior = jnp.zeros((), dtype), self._as(dtype)
        for name in self.names:
            value = jnp.asarray(params[name], dtype)
            distribution = prior.conditional(name, params)
            term = self._invalidate(name, distribution, supported_log_density(distribution, value))
            # A parent outside its support can make its child's density NaN.
            total += jnp.where(total == -jnp.inf, 0, term) if self.links else term
        return total.astype(dtype)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Params:
        # Each random draw is slow to compile, so distributions of one form are drawn together.
        groups: dict[Any, dict[str, Packed]] = {}
        roots = set(self.names) - {link.name for link in self.links}
        for name, packed in zip(self.names, self._as(float).packed):
            if packed.kind.sample is dist.Distribution.sample:
                raise TypeError(
                    f"The prior of {name!r}, a {packed.kind.__name__}, has no sample method. Add "
                    "one: the search for modes starts from draws of the prior."
                )
            leaves, structure = jax.tree.flatten(packed)
            if name in roots:
                groups.setdefault((structure, *map(jnp.shape, leaves)), {})[name] = packed
        keys = jax.random.split(key, len(self.names))
        draws: Params = {}
        for group in groups.values():
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *group.values())
            own_keys = keys[len(draws) : len(draws) + len(group)]
            sample_group = jax.vmap(lambda packed, key: packed.unpack().sample(key, shape))
            with use_full_precision():
                draws.update(zip(group, sample_group(stacked, own_keys)))
        for link, own_key in zip(self.links, keys[len(roots) :]):

            def draw(key: PRNGKeyArray, params: Params, link: ConditionalPrior = link) -> Array:
                return link(params).unpack().sample(key)

            mapped = draw
            for _ in shape:
                mapped = jax.vmap(mapped)
            draws[link.name] = mapped(jax.random.split(own_key, shape), draws)
        return {name: draws[name] for name in self.names}

    @property
    def size(self) -> int:
        """The dimension of the unconstrained space."""
        return sum(math.prod(free_shape(distribution)) for distribution in self.distributions)

    def mask(self, names: Iterable[str]) -> Bool[np.ndarray, " d"]:
        """Return which unconstrained coordinates belong to the named parameters."""
        sizes = [math.prod(free_shape(distribution)) for distribution in self.distributions]
        return np.repeat(np.isin(self.names, list(names)), sizes)

    def constrain(self, position: Float[Array, " d"]) -> tuple[Params, Float[Array, ""]]:
        """Return the parameters at an unconstrained position, and the position's log density."""
        params: Params = {}
        log_density, start, prior = jnp.zeros(()), 0, self._as(float)
        for name in self.names:
            distribution = prior.conditional(name, params)
            shape, transform = free_shape(distribution), bijection(distribution)
            free = position[start : start + math.prod(shape)].reshape(shape)
            start += free.size
            if self.is_noncentered and name in self.group_effects:
                location, scale = get_location_scale(distribution)
                free, log_density = location + scale * free, log_density + jnp.log(scale).sum()
            with use_full_precision():
                params[name] = transform(free)
                log_density += transform.log_abs_det_jacobian(free, params[name]).sum()
            term = compute_log_prob(distribution, params[name]).sum()
            log_density += self._invalidate(name, distribution, term)
        return params, log_density

    def unconstrain(self, params: Params) -> Float[Array, " d"]:
        prior, parts = self._as(float), []
        for name in self.names:
            distribution = prior.conditional(name, params)
            free = bijection(distribution).inv(params[name])
            if self.is_noncentered and name in self.group_effects:
                location, scale = get_location_scale(distribution)
                free = (free - location) / scale
            parts.append(free.ravel())
        return jnp.concatenate(parts)

    def _invalidate(self, name: str, distribution: dist.Distribution, term: Array) -> Array:
        """Return `term`, or NaN if earlier parameters have put an argument out of its range."""
        is_linked = any(link.name == name for link in self.links)
        return jnp.where(has_valid_arguments(distribution), term, jnp.nan) if is_linked else term

    def _as(self, dtype: DTypeLike) -> Prior:
        def cast(x: Any) -> Any:
            return jnp.asarray(x, dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

        return replace(self, packed=jax.tree.map(cast, self.packed))


@jax.jit
def _over_draws(link: ConditionalPrior, draws: Params) -> Array:
    return jax.vmap(lambda chain: jax.lax.map(link, chain))(draws)


def _pack_prior(name: str, distribution: Any) -> Packed:
    if not isinstance(distribution, dist.Distribution):
        raise TypeError(
            f"The prior of {name!r} must be a NumPyro distribution, such as dist.Normal(0, 1); "
            f"got {distribution!r}. Write a fixed value into the model itself."
        )
    base = distribution
    while not isinstance(
        base, dist.ImproperUniform | dist.MaskedDistribution | dist.Unit | dist.Delta
    ):
        if not isinstance(getattr(base, "base_dist", None), dist.Distribution):
            break
        base = base.base_dist
    else:
        raise ValueError(
            f"The prior of {name!r} is improper or has no density ({type(base).__name__}), which "
            "leaves the evidence arbitrary. Use a wide proper prior, such as dist.Normal(0, 100)."
        )
    if distribution.support is None:
        raise TypeError(
            f"The prior of {name!r}, a {type(distribution).__name__}, has no support. Declare one "
            "in its class, such as support = dist.constraints.real."
        )
    if distribution.support.is_discrete:
        raise ValueError(
            f"The prior of {name!r} is discrete, and parameters must be continuous. "
            "Declare one model for each value, and combine them in an Average."
        )
    return Packed.of(distribution, floats=True)
