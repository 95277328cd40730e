"""Files and frames -> blocks of raw columns. Nothing here says what a cell means."""
