"""The processor cores that this process may use."""

import os


def get_core_count() -> int:
    """Return the number of cores in the process's affinity mask, as a scheduler sets it."""
    # Python 3.12, which some GPU machines have, lacks process_cpu_count.
    if hasattr(os, "process_cpu_count"):
        return os.process_cpu_count() or 1
    return len(os.sched_getaffinity(0))
