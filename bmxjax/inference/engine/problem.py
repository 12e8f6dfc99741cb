"""The posterior density of one submodel in unconstrained space: all that an algorithm sees."""

import dataclasses
import threading
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from bmxjax._compiler.graph import Source
from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.backends import take
from bmxjax._runtime.chunking import row_count
from bmxjax._runtime.execution_plan import ExecutionPlan
from bmxjax._runtime.hoisting import hoist, separate
from bmxjax._runtime.meshes import replicate
from bmxjax._runtime.pytree import HostOnly
from bmxjax._runtime.row_layouts import RowSlice
from bmxjax._runtime.summation import Sum, is_worth_tuning
from bmxjax.inference.engine.coordinates import Ordering, Rotation
from bmxjax.inference.engine.marginalization import Collapsed, LinearParameters
from bmxjax.inference.engine.reparameterization import Reparameterization
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.black_box import HostFunction, outputs, with_outputs
from bmxjax.likelihoods.centering import ReferencePoint
from bmxjax.likelihoods.correlated import Joint, is_correlated
from bmxjax.likelihoods.row_validation import UNOPTIMISED
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.data.validation import is_traced
from bmxjax.models.priors.prior import Params, Prior, anonymize_keys, list_aliases

_MIN_FAST_MATH_CORRELATED = 100
_MAX_BATCHED_COEFFICIENTS = 32
_FEW_PARAMETERS, _FEW_ROWS, _MAX_CHEAP_WORK = 8, 512, 2**16
# Dithering, in posterior sds, and the unconstrained sd past which it could cross a bound.
_DITHER, _MAX_DITHERED_WIDTH = 0.05, 0.1
# Each result of a black box is copied about this many times on its way to compiled code.
_HOST_FUNCTION_WORK = 4
# A black box need not be safe in two threads at once.
_HOST_FUNCTION_LOCK = threading.Lock()


def should_use_fast_math(likelihood: Likelihood, data: Data, n: int | None = None) -> bool:
    """Return whether the density on `n` rows, by default all of them, is worth tuning."""
    if likelihood.is_opaque:
        return False
    if is_correlated(likelihood, data):
        return data.y.size >= _MIN_FAST_MATH_CORRELATED
    row_cost = max(1, (len(likelihood.names) + 1) // 2, likelihood.row_width // 8)
    return is_worth_tuning(n or len(data), row_cost)


def plan_execution(size: int, n: int, work: int, use_fast_math: bool) -> ExecutionPlan:
    """Return the plan for `size` parameters and `n` independent rows."""
    is_simple = size <= _FEW_PARAMETERS
    is_cheap = not use_fast_math or (is_simple and n * size <= _MAX_CHEAP_WORK)
    return ExecutionPlan(on_cpu(), work, use_fast_math, is_cheap, is_simple and n <= _FEW_ROWS)


class Problem(eqx.Module):
    """The log of prior times likelihood times Jacobian. Where that is undefined it is -inf.

    Its values leave out `log_density_offset`, which float32 could not hold beside them. For the
    joined rows of a batch, `constant` is the part of the sum that reads no parameter.
    """

    prior: Prior
    names: HostOnly[tuple[str, ...]]  # The user's names for the prior's aliases.
    log_likelihood: Sum | Joint | Collapsed
    plan: ExecutionPlan = eqx.field(static=True)
    is_differentiable: bool = eqx.field(static=True)
    reparameterization: Reparameterization | None = None
    host_functions: tuple[HostFunction, ...] = ()
    x: HostOnly[Inputs] = eqx.field(default_factory=HostOnly)  # For the host functions.
    log_density_offset: float = 0.0
    constant: Sum | None = None
    ordering: Ordering | None = None
    rotation: Rotation | None = None
    size: int = eqx.field(static=True, kw_only=True)  # Of a position.

    @classmethod
    def build(
        cls,
        prior: Prior,
        likelihood: Likelihood,
        data: Data,
        use_fast_math: bool,
        mask_gradients: bool,
        mesh: Mesh | None = None,
        reference: ReferencePoint | None = None,
    ) -> Problem:
        """Return the problem of one data set. `mesh` shares out its positions."""
        if reference is not None:
            reference = reference._replace(widths=anonymize_keys(reference.widths, prior.names))
        names, size, prior = prior.names, prior.size, prior.anonymous()
        options = use_fast_math, mask_gradients, reference
        total = build_log_likelihood(prior, likelihood.anonymous(names), data, *options)
        host_functions = likelihood.host_functions
        if isinstance(total, Sum):
            n = row_count(data.y)
            width = total.program.graph.row_width * (1 + _HOST_FUNCTION_WORK * len(host_functions))
            plan = plan_execution(size, n, n * width, use_fast_math)
        else:
            plan = plan_execution(size, len(data), data.y.size**2, use_fast_math)
            is_sequential = use_fast_math and total.whitener is None
            plan = plan._replace(is_cheap=not use_fast_math, is_sequential=is_sequential)
        is_differentiable, origin = likelihood.without_gradient is None, np.zeros(size)
        return cls(
            prior,
            HostOnly(names),
            replicate(total, mesh),
            plan._replace(is_sharded=data.shards is not None, mesh=mesh),
            is_differentiable,
            # On small data reparameterization seldom applies, and would only lengthen compilation.
            Reparameterization(origin, origin) if use_fast_math and is_differentiable else None,
            host_functions,
            HostOnly(data.all_inputs if host_functions else None),
            size=size,
        )

    @classmethod
    def build_joined(
        cls,
        prior: Prior,
        likelihood: Likelihood,
        data: Data,
        plan: ExecutionPlan,
        mesh: Mesh | None,
    ) -> Problem:
        """Return the problem of a batch's joined rows, from which `select_rows` takes one's."""
        names, prior, is_differentiable = (
            prior.names,
            prior.anonymous(),
            not likelihood.without_gradient,
        )
        varying, constant = replicate(_separate(prior, likelihood.anonymous(names), data), mesh)
        return cls(
            prior,
            HostOnly(names),
            varying,
            plan,
            is_differentiable,
            constant=constant,
            size=prior.size,
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter that a position holds, by the user's name."""
        names = {alias: name for name, alias in list_aliases(self.names.value or ()).items()}
        return {names[alias]: shape for alias, shape in self.prior.shapes.items()}

    def anonymize(self, params: Params) -> Params:
        return anonymize_keys(params, self.names.value or ())

    @property
    def projected(self) -> set[str]:
        """The parameters in place of which a position holds an offset from least squares."""
        total, aliases = self.log_likelihood, list_aliases(self.names.value or ())
        projected = total.linear.projected if isinstance(total, Collapsed) else ()
        return {name for name, alias in aliases.items() if alias in projected}

    @property
    def is_offset(self) -> Bool[np.ndarray, " d"]:
        total = self.log_likelihood
        return self.prior.mask(total.linear.projected if isinstance(total, Collapsed) else ())

    def collapse(self, linear: LinearParameters) -> Problem:
        """Return the problem that remains when the `linear` parameters are solved for."""
        collapsed = Collapsed(self.log_likelihood, self.prior, replicate(linear, self.plan.mesh))
        prior, count = collapsed.reduce_prior(), jnp.size(linear.surrogate.sd)
        count += collapsed.integrated_size
        work = int(self.plan.work * (2 + count) + count**3 // 8)
        is_simple = prior.size <= _FEW_PARAMETERS
        plan = self.plan._replace(
            work=work,
            is_cheap=is_simple and work <= _MAX_CHEAP_WORK // 4,
            is_small=is_simple,
            is_sequential=self.plan.is_sequential or count > _MAX_BATCHED_COEFFICIENTS,
        )
        return dataclasses.replace(
            self,
            prior=prior,
            log_likelihood=collapsed,
            plan=plan,
            reparameterization=None,
            size=prior.size,
        )

    def select_rows(self, rows: RowSlice) -> Problem:
        """Return the problem of one data set of a batch."""
        assert isinstance(self.log_likelihood, Sum)
        assert self.constant is not None
        offset = dataclasses.replace(self.constant, row_layout=rows)(None)
        total = dataclasses.replace(self.log_likelihood, row_layout=rows, offset=offset)
        return dataclasses.replace(self, log_likelihood=total)

    def with_row_block(self, block: int) -> Problem:
        """Return it with a batch's rows taken `block` at a time. Other problems are unchanged."""
        total = self.log_likelihood
        if not (isinstance(total, Sum) and isinstance(total.row_layout, RowSlice)):
            return self
        rows = dataclasses.replace(total.row_layout, block=block)
        return dataclasses.replace(self, log_likelihood=dataclasses.replace(total, row_layout=rows))

    def center(
        self,
        prior: Prior,
        likelihood: Likelihood,
        data: Data,
        position: Float[np.ndarray, " d"],
        scale: Float[np.ndarray, "d d"],
    ) -> Problem:
        """Return the same density, precise in float32 within a few `scale`s of `position`."""
        conditional_sds = 1 / np.linalg.norm(np.linalg.inv(scale), axis=0)
        is_narrow = np.linalg.norm(scale, axis=1) < _MAX_DITHERED_WIDTH
        shift = _DITHER / len(position) ** 0.5 * conditional_sds * is_narrow
        pairs = constrain(self, np.array([position, position + shift]))[0]
        params = {name: pair[0] for name, pair in pairs.items()}
        params = with_outputs(self.host_functions, params, data.all_inputs, float)
        widths = {name: pair[1] - pair[0] for name, pair in pairs.items()}
        reference, offset = ReferencePoint.at(likelihood, data, params, widths)
        options = self.plan.use_fast_math, True, self.plan.mesh, reference
        problem = Problem.build(prior, likelihood, data, *options)
        return dataclasses.replace(problem, log_density_offset=offset)

    def run_host_functions(self, positions: Float[np.ndarray, "points d"], count: int) -> Params:
        """Run the black boxes at the first `count` positions, where the prior allows them."""
        if self.x.value is None:
            return {}
        params, log_priors = constrain(self, positions)
        allowed = np.flatnonzero(np.isfinite(log_priors[:count]))
        draws = {name: values[allowed] for name, values in params.items()}
        with _HOST_FUNCTION_LOCK:
            results = outputs(self.host_functions, draws, self.x.value, len(allowed))
        padded = {label: np.zeros((len(positions), *r.shape[1:])) for label, r in results.items()}
        for label, values in results.items():
            padded[label][allowed] = values
        return padded

    def constrain(self, position: Float[Array, " d"]) -> tuple[Params, Float[Array, ""]]:
        """Return the parameters at a position, and the position's log prior density."""
        return _constrain_one(self.prior, self.coordinates, position)

    @property
    def coordinates(self) -> tuple[Reparameterization | None, Rotation | None, Ordering | None]:
        return self.reparameterization, self.rotation, self.ordering

    def evaluate(self, position: Float[Array, " d"], outputs: Params) -> tuple[Array, Array]:
        """Return the log density and the prior's part of it, given the black boxes' `outputs`."""
        params, log_prior = self.constrain(position)
        log_density = log_prior + self.log_likelihood(params | outputs)
        return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf), log_prior

    def __call__(self, position: Float[Array, " d"]) -> Float[Array, ""]:
        return self.evaluate(position, {})[0]


def constrain(
    problem: Problem, positions: Float[np.ndarray, "points d"]
) -> tuple[Params, np.ndarray]:
    """Return the parameters at each position, and its log prior density."""
    run = _constrain_unoptimized if problem.constant is None else _constrain_optimized
    params, log_priors = jax.device_get(run(problem.prior, problem.coordinates, positions))
    return dict(zip(problem.shapes, map(params.get, problem.prior.names))), log_priors


def build_log_likelihood(
    prior: Prior,
    likelihood: Likelihood,
    data: Data,
    use_fast_math: bool,
    mask_gradients: bool,
    reference: ReferencePoint | None = None,
) -> Sum | Joint:
    """Return the log likelihood, with the work that reads no parameter already done."""
    masks = Source.PARAMETERS if mask_gradients else Source.NONE
    likelihood = likelihood.anonymous().with_gradient_masks(masks)
    if is_correlated(likelihood, data):
        joint = Joint.of(likelihood, data)
        whitener, eigenvalues = _factorize(prior, joint)
        # Under a trace, nothing could check that the eigenvalues are precise enough.
        if eigenvalues is not None and (is_traced(eigenvalues) or np.isnan(eigenvalues).any()):
            return joint
        return dataclasses.replace(joint, whitener=whitener, eigenvalues=eigenvalues)
    run_hoist = _hoist_optimized if use_fast_math or not on_cpu() else _hoist_unoptimized
    total, unchanged = run_hoist(prior, likelihood, data, reference, use_fast_math)
    if data.shards is not None:  # Shards must get their calls in one order.
        jax.block_until_ready(total)
    # Returning the data's own columns from compiled code would copy them.
    rows = likelihood.rows(data)
    columns = total.program.bind_inputs(Source.ROW, reference.rows(rows) if reference else rows)
    return dataclasses.replace(total, columns=total.columns | {k: columns[k] for k in unchanged})


def build_placeholders(prior: Prior, likelihood: Likelihood, data: Data) -> Params:
    """Return zeros shaped like the parameters and the black boxes' results."""
    results = {function.label: jnp.zeros(data.y.shape) for function in likelihood.host_functions}
    return {name: jnp.zeros(shape) for name, shape in prior.shapes.items()} | results


def _constrain_one(
    prior: Prior, coordinates: tuple[Any, Any, Any], position: Float[Array, " d"]
) -> tuple[Params, Float[Array, ""]]:
    (reparameterization, rotation, ordering), log_factor = coordinates, 0.0
    if reparameterization is not None:
        position, log_factor = reparameterization.apply(position)
    if rotation is not None:
        position, log_jacobian = take(rotation.apply(position[:, None]), (..., 0))
        log_factor += log_jacobian
    if ordering is not None:
        log_factor += ordering.compute_log_weight(position)
    params, log_prior = prior.constrain(position)
    return params, log_prior + log_factor


_constrain_optimized = jax.jit(jax.vmap(_constrain_one, (None, None, 0)))
_constrain_unoptimized = jax.jit(
    jax.vmap(_constrain_one, (None, None, 0)), compiler_options=UNOPTIMISED
)


@jax.jit
def _factorize(prior: Prior, joint: Joint) -> tuple[Array | None, Array | None]:
    return joint.factorize(build_placeholders(prior, joint.likelihood, joint.data))


@jax.jit
def _separate(prior: Prior, likelihood: Likelihood, data: Data) -> tuple[Sum, Sum]:
    likelihood = likelihood.with_gradient_masks(Source.PARAMETERS)
    return separate(likelihood.total(build_placeholders(prior, likelihood, data), data))


def _hoist(
    prior: Prior,
    likelihood: Likelihood,
    data: Data,
    reference: ReferencePoint | None,
    use_fast_math: bool,
) -> tuple[Sum, dict[int, None]]:
    params = build_placeholders(prior, likelihood, data)
    if reference is None:
        total = hoist(likelihood.total(params, data))
    else:
        term, rows = partial(reference.term, likelihood, data), likelihood.rows(data)
        total = hoist(Sum.of(term, params, reference.rows(rows), data.row_layout))
    computed = {k: c for k, c in total.columns.items() if k not in total.program.graph.inputs}
    unchanged = dict.fromkeys(total.columns.keys() - computed.keys())
    return dataclasses.replace(total, columns=computed, reassociates=use_fast_math), unchanged


_hoist_optimized = jax.jit(_hoist, static_argnums=4)
_hoist_unoptimized = jax.jit(_hoist, static_argnums=4, compiler_options=UNOPTIMISED)
