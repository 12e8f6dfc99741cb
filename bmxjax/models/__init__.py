"""What a user declares: data, models, and the ways to combine them."""
