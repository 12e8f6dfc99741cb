"""The options that long calls take, such as `seed`, `draws` and `progress`."""

import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from bmxjax._runtime.checkpoints.store import CheckpointStore

_MAX_DRAWN_NUMBERS = 2**32


class Settings(NamedTuple):
    """The options of one `fit` or `fit_batch`. `mesh` shares out chains, or a batch's data sets."""

    chains: int
    draws: int
    warmup: int
    method: str
    budget: float
    bar: tqdm
    mesh: Mesh | None = None
    checkpoint_store: CheckpointStore = CheckpointStore()
    chunk_size: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.chains, self.draws

    def within(self, *scope: object) -> Settings:
        """Return these options for one part of the work, with its own scope in the checkpoint."""
        return self._replace(checkpoint_store=self.checkpoint_store.within(*scope))

    def show_stage(self, title: str, total: int, done: int = 0) -> Callable[[int], object]:
        """Show a stage on the progress bar, and return the function that advances it."""
        self.bar.set_postfix_str(title, refresh=False)
        self.bar.total, self.bar.n, self.bar.last_print_n = int(total), int(done), int(done)
        return self.bar.update


def seed_entropy(seed: int | PRNGKeyArray) -> list[int]:
    if isinstance(seed, jax.Array | np.ndarray) and seed.dtype.name.startswith(("key", "uint32")):
        return np.ravel(jax.random.key_data(seed)).tolist()
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or a JAX key; got {seed!r}.")
    return list(divmod(int(seed) % 2**64, 2**32))


def require_room(caller: str, numbers: int, remedy: str) -> None:
    if numbers > _MAX_DRAWN_NUMBERS:
        raise ValueError(
            f"The draws would hold {numbers:,} numbers, and {caller} keeps at most "
            f"{_MAX_DRAWN_NUMBERS:,}. {remedy}."
        )


def progress_bar(title: str, progress: bool | None) -> tqdm:
    """Return a bar that appears at once, never, or by default after a second."""
    delay = 1.0 if progress is None else 0.0
    return tqdm(desc=title, disable=progress is not None and not progress, delay=delay, leave=False)
