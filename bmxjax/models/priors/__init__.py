"""Priors, and NumPyro distributions as pytrees."""
