"""Timing and reporting, shared by the benchmarks."""

import multiprocessing
import os
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

import numpy as np

# Python 3.12, which some GPU machines have, lacks process_cpu_count.
CORE_COUNT = getattr(os, "process_cpu_count", os.cpu_count)()


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def median_times(functions, repeats):
    """Time functions in turn, after one call each, so that a noisy machine treats them alike."""
    times = [[timed(function)[0] for function in functions] for _ in range(repeats + 1)]
    return np.median(times[1:], axis=0)


def call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def describe_machine():
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro"))
    cores = f"{CORE_COUNT} {platform.machine()} cores"
    return f"{cores}, Python {platform.python_version()}, {packages}"


def print_table(rows):
    """Print dicts as a Markdown table, with three significant figures."""

    def shown(value):
        return value if isinstance(value, str) else f"{float(f'{value:.3g}'):,g}"

    rows = list(rows)
    lines = [rows[0], ["---"] * len(rows[0]), *(map(shown, row.values()) for row in rows)]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)
