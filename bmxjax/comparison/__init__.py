"""Comparison and stacking of several fits to the same data."""
