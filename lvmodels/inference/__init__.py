"""The record of an estimate, and the standard errors, intervals and tests made from it."""
