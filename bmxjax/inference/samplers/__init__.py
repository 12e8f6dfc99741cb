"""SMC, NUTS, independence Metropolis, importance sampling and variational inference."""
