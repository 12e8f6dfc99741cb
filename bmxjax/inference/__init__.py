"""Fitting: exact posteriors, optimisation, samplers and evidence."""
