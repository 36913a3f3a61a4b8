"""Item models integrated on one grid that all clusters share."""
