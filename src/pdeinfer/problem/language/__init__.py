"""The language of problem files: its grammar, names, vectors and units, written out as scalar expressions."""
