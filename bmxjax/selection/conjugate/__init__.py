"""Closed-form evidence and posteriors of Gaussian regressions."""
