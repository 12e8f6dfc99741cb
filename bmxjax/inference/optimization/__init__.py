"""Start points, L-BFGS, the Laplace approximation and the search for modes."""
