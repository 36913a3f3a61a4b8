"""Small published data sets, as tables of response patterns with their counts."""

from itertools import product

import pandas as pd


def load_influenza() -> pd.DataFrame:
    """Infection of 263 people in four outbreaks of influenza in Michigan.

    Returns
    -------
    DataFrame
        A row for each of the 16 patterns. ``y1`` to ``y4`` are 1 for infection in 1977, 1978,
        1980 and 1981, and ``count`` is the number of people: pass it as ``freq_weights``.

    References
    ----------
    Haber, M. (1986). Testing for pairwise independence. *Biometrics* 42, 429-435.

    Examples
    --------
    >>> import lvmodels as lv
    >>> lv.datasets.load_influenza().head(3)
       y1  y2  y3  y4  count
    0   0   0   0   0    140
    1   0   0   0   1     31
    2   0   0   1   0     16
    """
    counts = [140, 31, 16, 3, 17, 2, 5, 1, 20, 2, 9, 0, 12, 1, 4, 0]
    return _pattern_table(["y1", "y2", "y3", "y4"], counts)


def load_leading_crowd() -> pd.DataFrame:
    """Two interviews with 3,398 schoolboys about the "leading crowd".

    Returns
    -------
    DataFrame
        A row for each of the 16 patterns. ``mem1`` and ``mem2`` are 1 if the boy saw himself as a
        member at the first and second interview, ``att1`` and ``att2`` are 1 if his attitude to
        the crowd was positive, and ``count`` is the number of boys: pass it as ``freq_weights``.

    References
    ----------
    Coleman, J. S. (1964). *Introduction to Mathematical Sociology*. Free Press of Glencoe.

    Examples
    --------
    >>> import lvmodels as lv
    >>> int(lv.datasets.load_leading_crowd()["count"].sum())
    3398
    """
    counts = [554, 338, 97, 85, 281, 531, 75, 184, 87, 56, 182, 171, 49, 110, 140, 458]
    return _pattern_table(["mem1", "att1", "mem2", "att2"], counts)


def _pattern_table(items: list[str], counts: list[int]) -> pd.DataFrame:
    return pd.DataFrame(product((0, 1), repeat=len(items)), columns=items).assign(count=counts)
