"""How one log density is evaluated. It is chosen once, from the cost and the platform."""

from typing import NamedTuple

from jax.sharding import Mesh

# In numbers worked through: a block that stays in cache, a call that outweighs its overhead, and
# a batch that takes an accelerator no longer than the call does.
_BLOCK_NUMBERS, _CALL_NUMBERS, _ACCELERATOR_NUMBERS = 2**13, 2**20, 2**25
# The least and the most positions in one call. The least share each chunk of large data in cache.
_VALUE_COUNTS, _GRADIENT_COUNTS = (32, 1024), (4, 128)
# Most calls for gradients have only a few lanes that count.
_GRADIENT_BLOCK = 16


class ExecutionPlan(NamedTuple):
    """A static part of compiled code.

    Attributes:
        is_cpu: Whether the arrays are on a CPU.
        work: Roughly how many numbers one evaluation works through.
        use_fast_math: Whether the density is large enough for reordered sums and threads to pay.
        is_cheap: Whether a thorough search for modes takes no more than about a second.
        is_small: Whether SMC is quicker than NUTS, even for a posterior with one mode.
        is_sequential: Whether each position factorises a matrix, so that a CPU takes them in turn.
        is_sharded: Whether the rows lie on several devices.
        mesh: The devices that share out the chains, and the batches of positions.
    """

    is_cpu: bool
    work: int
    use_fast_math: bool
    is_cheap: bool
    is_small: bool
    is_sequential: bool = False
    is_sharded: bool = False
    mesh: Mesh | None = None

    @property
    def is_distributed(self) -> bool:
        """Whether several devices take part, which must all get the same calls in one order."""
        return self.is_sharded or self.mesh is not None

    @property
    def is_threaded(self) -> bool:
        """Whether the host's threads may share out independent calls."""
        return self.is_cpu and not self.is_distributed

    def get_block_size(self, with_gradients: bool) -> int:
        """Return how many positions a CPU takes at once, within a call."""
        least, most = _GRADIENT_COUNTS if with_gradients else _VALUE_COUNTS
        least, most = (
            least if self.use_fast_math else 4,
            _GRADIENT_BLOCK if with_gradients else most,
        )
        return 1 if self.is_sequential else _clip(_BLOCK_NUMBERS // self.work, least, most)

    def get_call_size(self, with_gradients: bool) -> int:
        """Return how many positions one call takes, on all the devices."""
        least, most = _GRADIENT_COUNTS if with_gradients else _VALUE_COUNTS
        numbers = _CALL_NUMBERS if self.is_cpu else _ACCELERATOR_NUMBERS
        return _clip(numbers // self.work, least, most) * (self.mesh.size if self.mesh else 1)


def _clip(requested: int, least: int, most: int) -> int:
    """Round down to a power of two, so that a block divides a call."""
    return 1 << max(least, min(requested, most)).bit_length() - 1
