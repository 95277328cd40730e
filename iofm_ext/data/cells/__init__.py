"""A column's format, chosen once from a sample: text, number, date, list or vector."""
