"""Spike-and-slab regression: model averaging over subsets of predictors."""
