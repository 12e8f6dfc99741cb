"""The driver of the tables of bad input."""

import pytest


def refusal_test(tables):
    """Return a test of calls, which are listed by their error and then by its message."""
    cases = [
        pytest.param(error, message, call, id=message)
        for error, table in tables.items()
        for message, call in table.items()
    ]

    @pytest.mark.parametrize(("error", "message", "call"), cases)
    def test(error, message, call):
        with pytest.raises(error, match=message):
            call()

    return test
