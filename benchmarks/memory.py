"""Peak resident memory of a process that holds the data and fits it, at n = 10,000,000."""

import sys

import numpy as np
from harness import call_in_new_process, describe_machine, peak_gigabytes, print_table
from problems import PROBLEMS, SIGMA, bmx_combination, simulate

SIZE = 10**7
PIECE = 10**5


def simulate_in_pieces(problem, n):
    """Simulating all at once would take more memory than the fit."""
    x = {name: np.empty((n, *column.shape[1:])) for name, column in simulate(problem, 1)[0].items()}
    y = np.empty(n)
    for start in range(0, n, PIECE):
        piece, y[start : start + PIECE] = simulate(problem, PIECE, seed=start)
        for name, column in x.items():
            column[start : start + PIECE] = piece[name]
    return x, y


def measure(name, n):
    import bmxjax as bmx

    x, y = simulate_in_pieces(PROBLEMS[name], n)
    fusion, data = bmx_combination(PROBLEMS[name]), bmx.Data(x, y, SIGMA)
    bmx.fit(fusion, data, draws=400, progress=False)  # The draws take next to no memory.
    size = (y.nbytes + sum(column.nbytes for column in x.values())) / 1e9
    return {
        "problem": name,
        "n": f"{n:,}",
        "data (GB)": size,
        "peak (GB)": peak_gigabytes(),
        "1 GB + 3 x data": 1 + 3 * size,
    }


if __name__ == "__main__":
    print(describe_machine())
    names = sys.argv[1:] or list(PROBLEMS)[:3]
    print_table(call_in_new_process(measure, name, SIZE) for name in names)
