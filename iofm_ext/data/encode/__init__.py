"""Cells of a known format -> ids, with one coder for each kind of column."""
