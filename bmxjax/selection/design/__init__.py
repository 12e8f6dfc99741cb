"""From tables, formulas and sufficient statistics to a design matrix."""
