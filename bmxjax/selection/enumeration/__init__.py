"""Exact sums over all models."""
