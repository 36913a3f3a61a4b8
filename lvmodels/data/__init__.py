"""From a data frame to numbers: columns, formulas, rows, groupings and weights."""
