"""The parts of `survey.py`: its problems, its rows, and what each side runs."""
