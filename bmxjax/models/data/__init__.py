"""Data sets, and the parsing and validation of tables, labels and units."""
