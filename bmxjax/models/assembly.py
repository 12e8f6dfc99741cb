"""Trace a combination's functions into the parts that its likelihoods are made of."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp

from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.densities import DistributionLikelihood
from bmxjax.likelihoods.normal import Fused, GaussianComponent
from bmxjax.models.imported.numpyro_model import build_likelihood
from bmxjax.models.model import Function, Model, NumPyroModel
from bmxjax.models.tracing import Signature, as_packed, trace, with_diagonal


class Assembler(NamedTuple):
    """`visible` gives the parameters that a model sees, or for None the shared ones."""

    signature: Signature
    visible: Callable[[str | None], dict[str, str]]
    noise_variance: Function

    def alone(self, name: str, model: Model) -> Likelihood:
        """Return the likelihood of one model by itself."""
        signature, visible = self.signature, self.visible(name)
        if isinstance(model, NumPyroModel):
            return build_likelihood(
                model, name, {bare: visible[bare] for bare in model.prior.names}, signature
            )
        if model.variance is None:
            label = label_of("result", name)
            program = trace(model.mean, label, visible, signature, partial(as_packed, label=label))
            return DistributionLikelihood(name, program, jnp.dtype(signature.dtype))
        component = self.component(name, model)
        return Fused((component,), self.noise(component.mean.shape))

    def component(self, name: str, model: Model) -> GaussianComponent:
        assert model.variance is not None
        mean = trace(model.mean, label_of("mean", name), self.visible(name), self.signature)
        elementwise = partial(self.elementwise, owner=name, shape=mean.shape)
        variance = elementwise(model.variance, label_of("variance", name))
        if model.covariance is None:
            return GaussianComponent(name, mean, variance)
        kernel = elementwise(model.covariance, label_of("covariance", name), pairs=True)
        return GaussianComponent(
            name, mean, with_diagonal(variance, kernel, self.signature), kernel
        )

    def noise(self, shape: tuple[int, ...]) -> TracedFunction:
        return self.elementwise(self.noise_variance, "noise_variance", None, shape)

    def elementwise(
        self,
        function: Function,
        label: str,
        owner: str | None,
        shape: tuple[int, ...],
        pairs: bool = False,
    ) -> TracedFunction:
        """Trace a function that gives one number, or one for each element of an observation."""
        program = trace(function, label, self.visible(owner), self.signature, pairs=pairs)
        if program.shape not in ((), shape):
            raise ValueError(
                f"{label} has shape {program.shape}, but one observation has shape {shape}. To "
                "vary it by row, put the values in x; a function or from_columns can read them."
            )
        return program


def label_of(part: str, name: str) -> str:
    return f"The {part} of model {name!r}"
