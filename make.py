"""Install bmxjax into .venv, then run its main example, its tests or its linters."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PROGRAMS = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")

# For each task: the extra that it needs, and its commands.
TASKS = {
    "example": ("examples", [["python", "examples/nuclear_masses.py"]]),
    "test": ("test", [["pytest", "-m", "not slow"]]),
    "test-slow": ("test", [["pytest", "-m", "slow and not exhaustive"]]),
    "test-exhaustive": ("test", [["pytest", "-m", "exhaustive"]]),
    "lint": (
        "lint",
        [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    ),
}


def main(arguments: list[str]) -> int | str:
    if len(arguments) != 1 or arguments[0] not in TASKS:
        return f"usage: python3 make.py {' | '.join(TASKS)}"
    extra, commands = TASKS[arguments[0]]
    if not PROGRAMS.exists():
        # h5py has no build for a later Python yet.
        version = (ROOT / ".python-version").read_text().strip()
        running = sys.version.startswith(f"{version}.")
        if not (python := sys.executable if running else shutil.which(f"python{version}")):
            return f"bmxjax needs Python {version}. Install it, and run make.py with it."
        subprocess.check_call([python, "-m", "venv", PROGRAMS.parent], cwd=ROOT)
    install = ["python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]"]
    print(f"Installing bmxjax[{extra}] into .venv", flush=True)
    for program, *options in [install, *commands]:
        if status := subprocess.call([PROGRAMS / program, *options], cwd=ROOT):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
