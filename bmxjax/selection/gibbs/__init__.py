"""Discrete Gibbs samplers over the inclusion indicators."""
