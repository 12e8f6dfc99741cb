"""Time every public call beside a peer or a floor, and write the table and figure of the docs.

docs/speed.md gives the method. Results are kept by row, so a run of some rows keeps the others.
"""

import argparse
import json
import re
import time
from functools import cache
from pathlib import Path

import numpy as np
from harness import describe_machine
from surveying.measure import measure
from surveying.rows import ROWS

ROOT = Path(__file__).resolve().parents[1]
PAGE, FIGURE = ROOT / "docs" / "speed.md", ROOT / "docs" / "speed.png"
RESULTS = ROOT / "benchmarks" / "survey.json"
COLUMNS = (
    "Call | Size | First (s) | Compiled (s) | Peak (GB) | Error | Tenfold (s) | Tenfold (GB) "
    "| Peer | Its first (s) | Its compiled (s) | Its peak (GB) | Its error | Lead | In "
    "| Tenfold lead"
)

measure_peer = cache(measure)  # Rows that give a peer the same job share one run of it.


def effective_draws(draws):
    """The smallest bulk or tail ESS of any number, summed over the data sets of a batch."""
    from arviz_stats.base import array_stats

    draws = np.moveaxis(draws, -1, 0)
    bulk = array_stats.ess(draws, method="bulk")
    tail = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    return np.minimum(bulk, tail).min(axis=0).sum()


def moments(calls):
    """Return the answer of the first call, with the mean and sd of any draws."""
    answer = calls[0][1] if calls else {}
    if "draws" not in answer:
        return answer
    draws = answer["draws"][0] if answer["draws"].ndim == 4 else answer["draws"]
    return answer | {"mean": draws.mean(axis=(0, 1)), "sd": draws.std(axis=(0, 1))}


def pooled(row, calls):
    """Return a peer's answer, to stand for the right one."""
    if calls and row.measure == "1/(MSE s)":
        return {"probability": np.mean([call[1]["probability"] for call in calls], axis=0)}
    return moments(calls)


def describe(row, calls, stopped, right):
    """Return the figures of one side at one size."""
    if not calls or stopped == "failed":
        return {"stopped": stopped}
    (first, *later), answers, peaks = zip(*calls)
    seconds = np.median(later or first)
    figures = {"first": first, "seconds": seconds, "compiled": bool(later), "peak": peaks[-1]}
    figures["converged"] = all(answer.get("converged", True) for answer in answers)
    if row.check in right and row.check in (answer := moments(calls)):
        scale = right["sd"] if row.check == "mean" else 1
        figures["error"] = np.max(np.abs(np.subtract(answer[row.check], right[row.check])) / scale)
    if row.measure == "time":
        figures["rate"] = 1 / seconds
    elif "draws" in answers[0]:
        figures["rate"] = np.median(
            [effective_draws(answer["draws"]) / spent for spent, answer, _ in calls[1:] or calls]
        )
    elif "probability" in answers[0] and later:
        spread = np.var([answer["probability"] for answer in answers], axis=0, ddof=1)
        figures["rate"] = 1 / (spread.mean() * seconds)
    return figures


def survey(row, scale, with_peer):
    size = max(round(row.size * scale), 2)
    sizes = (size, 10 * size) if row.size else (0,)
    ours, theirs = measure(row.job, sizes), []
    if with_peer:
        theirs = measure_peer(row.peer.job, sizes if row.peer.tenfold else sizes[:1])
    known = row.right(size) if row.right else {}
    right = known or pooled(row, theirs[0][0] if theirs else [])
    if row.peer.name.startswith("Floor: BMS"):  # It answers for another slab.
        known = {}
    return {
        "machine": describe_machine(),
        "ours": [describe(row, *each, answer) for each, answer in zip(ours, (right, {}))],
        "peer": [describe(row, *each, answer) for each, answer in zip(theirs, (known, {}))],
    }


def at(result, side, index):
    return result[side][index] if index < len(result[side]) else {}


def lead(result, index):
    ours, theirs = at(result, "ours", index), at(result, "peer", index)
    if "rate" in ours and "rate" in theirs and ours["compiled"] and theirs["compiled"]:
        return ours["rate"] / theirs["rate"]
    return None


def number(value):
    return "" if value is None else f"{float(f'{value:.2g}'):,g}"


def duration(figures):
    if "seconds" not in figures:
        return figures.get("stopped", "")
    marks = " †" * (not figures["compiled"]) + " ‡" * (not figures["converged"])
    return number(figures["seconds"]) + marks


def line(row, result, scale=1):
    def side(figures):
        first, peak, error = (number(figures.get(name)) for name in ("first", "peak", "error"))
        return first, duration(figures), peak, error

    tenfold = at(result, "ours", 1)
    cells = [
        row.name,
        f"{round(row.size * scale):,} {row.unit}" if row.size else "",
        *side(at(result, "ours", 0)),
        duration(tenfold),
        number(tenfold.get("peak")),
        row.peer.name,
        *side(at(result, "peer", 0)),
        number(lead(result, 0)),
        row.measure,
        number(lead(result, 1)),
    ]
    return f"| {' | '.join(cells)} |"


def write_table(results):
    machines = "; ".join(sorted({result["machine"] for _, result in results}))
    lines = [
        f"Measured on {machines}.\n",
        f"![bmxjax's lead over the peer or the floor of each row]({FIGURE.name})\n",
        f"| {COLUMNS} |",
        "|---" * len(COLUMNS.split("|")) + "|",
        *(line(*each) for each in results),
    ]
    before, _, after = re.split(r"<!-- /?survey -->", PAGE.read_text(encoding="utf-8"))
    table = "\n".join(lines)
    PAGE.write_text(f"{before}<!-- survey -->\n{table}\n\n<!-- /survey -->{after}", "utf-8")


def draw_figure(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.17 * len(results)), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(results))
    floors = np.array([row.peer.name.startswith("Floor") for row, _ in results])
    usual, tenfold = (np.array([lead(each, k) for _, each in results], float) for k in (0, 1))
    axes.plot(usual[~floors], positions[~floors], "o", label="Over a peer")
    axes.plot(usual[floors], positions[floors], "s", color="grey", label="Over a floor")
    axes.plot(tenfold, positions, "k|", label="At ten times the size")
    axes.axvline(2, color="C3", linewidth=1, label="A lead of 2")
    axes.set(xscale="log", xlabel="bmxjax's lead", ylim=(len(results) - 0.5, -0.5))
    axes.set_yticks(positions, [row.name for row, _ in results], fontsize=8)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(FIGURE, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="run the rows whose names have any of these")
    parser.add_argument("--no-peers", action="store_true", help="run bmxjax alone")
    parser.add_argument("--smoke", action="store_true", help="a tenth of the size; write nothing")
    options = parser.parse_args()
    parts, scale = [part.lower() for part in options.parts or [""]], 0.1 if options.smoke else 1
    rows = [row for row in ROWS if any(part in row.name.lower() for part in parts)]
    if not rows:
        parser.error("No row has such a name. They are:\n" + "\n".join(row.name for row in ROWS))
    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    print(f"| {COLUMNS} |")
    for row in rows:
        began = time.perf_counter()
        kept[row.name] = survey(row, scale, not options.no_peers)
        print(line(row, kept[row.name], scale), f"{time.perf_counter() - began:.0f} s", flush=True)
        if not options.smoke:
            RESULTS.write_text(json.dumps(kept, indent=1))
    if not options.smoke:
        results = [(row, kept[row.name]) for row in ROWS if row.name in kept]
        write_table(results)
        draw_figure(results)


if __name__ == "__main__":
    main()
