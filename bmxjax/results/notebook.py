"""Results as HTML, for notebooks."""

import html
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 30


def as_html(lines: list[str], *tables: "pd.DataFrame") -> str:
    """Return lines and tables in which names are text: neither HTML nor MathJax's formulas."""
    parts = [f"<p>{'<br>'.join(html.escape(line.strip()) for line in lines)}</p>"]
    parts += [
        table.to_html(max_rows=_SHOWN_ROWS, float_format="{:.4g}".format, border=0)
        for table in tables
        if len(table)
    ]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
