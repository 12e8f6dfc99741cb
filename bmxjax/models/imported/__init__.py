"""Models that are imported from NumPyro."""
