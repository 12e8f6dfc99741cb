"""The likelihoods that declarations compile to, and their validation on data."""
