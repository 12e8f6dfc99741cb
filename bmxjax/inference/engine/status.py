"""What is known of one data set's posterior, as flags, and the text of those that are faults."""

from enum import IntFlag, auto


class Status(IntFlag):
    """The policy reads these. Compiled code returns them as integers."""

    NONE = 0
    # From the plan.
    DIFFERENTIABLE = auto()
    CHEAP = auto()
    SMALL = auto()
    PREFERS_NUTS = auto()
    REQUIRES_NUTS = auto()
    # From the search for modes.
    UNIMODAL = auto()
    RESOLVED = auto()
    ROUGH = auto()
    OPEN_SEARCH = auto()
    # From the policy: another form of the problem takes over.
    DEFERRED = auto()
    # From a sampler. A rejected run has no usable draws.
    REJECTED = auto()
    NO_FINITE_START = auto()
    DRIFTING = auto()
    UNREACHED_MODE = auto()
    MISSING_MASS = auto()
    OVER_BUDGET = auto()
    CONVERGED = auto()


MESSAGES = {
    Status.DRIFTING: (
        "SMC's particles were still drifting when it stopped, as they do in a funnel. "
        "Reparametrise the model, or tighten the priors."
    ),
    # Samplers cannot enter the neck of a funnel, and often nothing in their draws shows that.
    Status.UNREACHED_MODE: (
        "The density has a mode that the draws did not reach, as in the neck of a funnel. "
        "Reparametrise the model, or tighten the priors of its scales."
    ),
    Status.OPEN_SEARCH: (
        "The likelihood has more peaks than the search for modes could resolve within its budget. "
        "Raise budget=, or narrow the priors of periods and locations."
    ),
    Status.MISSING_MASS: (
        "Independent probes found posterior mass that the draws did not reach. Raise budget=, or "
        "tighten the priors."
    ),
    Status.OVER_BUDGET: "The fit used up its budget of density evaluations. Raise budget=.",
}
