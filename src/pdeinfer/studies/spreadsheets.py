"""Tables that are safe to open in a spreadsheet."""

import re

import pandas as pd


def inert(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with an apostrophe before each text that would be taken for a formula. The table reader drops it."""

    def marked(cell: object) -> object:
        is_formula = isinstance(cell, str) and re.match(r"\s*[-=+@](?![\d.]+$)", cell)
        return f"'{str(cell).lstrip()}" if is_formula else cell

    return frame.map(marked).rename(columns=marked)
