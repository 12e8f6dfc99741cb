"""Run one side of a row in a fresh process, under a time limit.

A job names a function `(*arguments, size, seed)` that does the untimed set-up, and returns the
call to time. That call gives a dict of answers. Only the job's own module is imported, so a peer's
memory does not count bmxjax.
"""

import contextlib
import multiprocessing
import os
import resource
import signal
import tempfile
import traceback
import warnings
from importlib import import_module

from harness import peak_gigabytes, timed

LIMIT = 40  # Seconds for each size.
REPEATS, ENOUGH = 5, 0.7  # Later calls stop at so many, or after so many seconds.


def calls(set_up, arguments, size):
    """Yield the seconds and the answer of a first call, and then of some on new data."""
    first, answer = timed(set_up(*arguments, size, 0))
    if "seconds" in answer:  # It has timed several runs itself.
        runs = [*zip(answer["seconds"], answer["probability"])]
        yield from ((seconds, {"probability": each}) for seconds, each in runs)
        return
    yield first, answer
    spent = 0
    for seed in range(1, REPEATS + 1 if first < LIMIT / 2 else 0):
        total, (seconds, answer) = timed(lambda seed: timed(set_up(*arguments, size, seed)), seed)
        yield seconds, answer
        if (spent := spent + total) > ENOUGH:
            break


def peak():
    ours = peak_gigabytes()
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    own, children = (each.ru_maxrss for each in usage)
    return ours * max(1, children / own)


def work(pipe, job, sizes, directory):
    os.setpgrp()  # So that a kill reaches R, or any other child, too.
    os.chdir(directory)
    warnings.simplefilter("ignore")  # The table says what has not converged.
    try:
        module, _, name = job[0].partition(".")
        set_up = getattr(import_module(f"{__package__}.{module}"), name)
        for size in sizes:
            for seconds, answer in calls(set_up, job[1:], size):
                if size != sizes[0]:
                    answer = {"converged": answer.get("converged", True)}
                pipe.send((seconds, answer, peak()))
            pipe.send(None)
    except Exception:
        traceback.print_exc()


def receive(pipe):
    """Return the calls at one size, and why they stopped if that was early."""
    found, left = [], LIMIT
    while True:
        waited, ready = timed(pipe.poll, max(left, 0))
        left -= waited
        if not ready:
            return found, f"over {LIMIT} s"
        try:
            message = pipe.recv()
        except EOFError:
            return found, "failed"
        if message is None:
            return found, None
        found.append(message)


def measure(job, sizes):
    """Return what `receive` gives for each of one or two sizes."""
    # A child of this process would inherit its peak memory; one of the fork server does not.
    context = multiprocessing.get_context("forkserver")
    pipe, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as directory:
        process = context.Process(target=work, args=(theirs, job, sizes, directory))
        process.start()
        theirs.close()
        try:
            found, stopped = receive(pipe)
            results, quick = [(found, stopped)], len(found) > 1 and not stopped
            if len(sizes) > 1:
                # A call that was too long to repeat would only use up the limit again.
                results.append(receive(pipe) if quick else ([], "not run"))
            return results
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
