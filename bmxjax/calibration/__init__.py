"""Simulated data, and the calibration of samplers against them."""
