"""What every algorithm runs on: the problem, its two drivers, and the loop over data sets."""
