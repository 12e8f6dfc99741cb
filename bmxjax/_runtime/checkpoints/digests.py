"""Hashes of arrays and text that are the same in every process."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from bmxjax._compiler.fingerprints import ArrayContent, convert_to_numpy
from bmxjax._compiler.traced_function import TracedFunction

# A longer array is summarised by this many weighted sums.
_MAX_SUMMARY_SIZE = 4096
_ROUNDING_ULPS = 4
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def compute_digest(tree: PyTree) -> bytes:
    """Return a hash of the exact bytes of some arrays, numbers and text."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(leaf)
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(array.reshape(-1).view(np.uint8).data)
    return total.digest()


@dataclass(frozen=True)
class Inexact:
    """A tree whose floats were computed, and may differ by a relative `eps ** exponent`."""

    tree: PyTree
    exponent: float


class Fingerprint(NamedTuple):
    """A hash of everything but the floats, which another processor may round differently."""

    digest: bytes
    values: Float[np.ndarray, " size"]
    tolerances: Float[np.ndarray, " size"]

    @classmethod
    def of(cls, tree: PyTree) -> Fingerprint:
        exact: list[Any] = []
        summaries = [np.zeros((2, 0))]
        for node in jax.tree.leaves(tree):
            exponent = node.exponent if isinstance(node, Inexact) else None
            for leaf in jax.tree.leaves(node.tree) if isinstance(node, Inexact) else [node]:
                if (array := convert_to_numpy(leaf)).dtype.kind != "f":
                    exact.append(array)
                    continue
                is_ordinary = np.isfinite(array) & (array != 0)
                special = np.nan_to_num(array[~is_ordinary], nan=1.0, posinf=2.0, neginf=3.0)
                exact += [f"{array.dtype}{array.shape}", np.packbits(is_ordinary), np.abs(special)]
                exact.append(np.packbits(array < 0))
                summaries.append(_summarize(array[is_ordinary], exponent))
        return cls(compute_digest(exact), *np.hstack(summaries))

    def matches(self, digest: bytes, values: Float[np.ndarray, " size"]) -> bool:
        is_same = digest == self.digest and values.shape == self.values.shape
        return is_same and bool(np.all(np.abs(values - self.values) <= self.tolerances))


def describe_program(program: TracedFunction) -> Inexact:
    """Return the operations, their wiring and the constants of a program, as text and arrays."""
    words: list[str] = []
    arrays: list[Any] = list(program.constants.values())
    pending = [program.graph.signature]
    while pending:
        match part := pending.pop():
            case ArrayContent():
                arrays.append(part.to_numpy())
            case tuple():
                words.append(f"({len(part)}")
                pending += part
            case frozenset():
                words += sorted(map(repr, part))
            case _:
                words.append(_ADDRESS.sub("", repr(part)))
    return Inexact((" ".join(words), arrays), 0.75)


def _summarize(
    values: Float[np.ndarray, " size"], exponent: float | None
) -> Float[np.ndarray, "2 sums"]:
    """Return weighted sums of consecutive logs, and how far rounding can move each.

    In logs, a change in a small value shows beside large ones. Data in float32 were rounded from
    float64, and so are the same on every processor.
    """
    length = max(1, -(-values.size // _MAX_SUMMARY_SIZE))
    logs = np.pad(np.log(np.abs(values, dtype=float)), (0, -values.size % length))
    chunks, weights = logs.reshape(-1, length), np.random.default_rng(0).uniform(0.5, 1, length)
    tolerances = _ROUNDING_ULPS * np.finfo(float).eps * (1 + np.abs(chunks)) @ weights
    if exponent is not None:
        tolerances += float(np.finfo(values.dtype).eps) ** exponent * length**0.5
    return np.array([np.sum(chunks * weights, axis=1), tolerances])
