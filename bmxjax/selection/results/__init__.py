"""`Selection` and `Selections`, with their marginals and predictions."""
