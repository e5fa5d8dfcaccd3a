"""The row collectives, which move rows by counts, offsets or indices instead of by expert ids."""
