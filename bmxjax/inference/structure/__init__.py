"""Find the structure of a model that the engine can use: linear parameters and symmetries."""
