"""The stored record of each kind of result."""
