"""The implementation of `bmxjax.weights`."""
