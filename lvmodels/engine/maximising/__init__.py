"""Climbing the likelihood by Newton's method, and refining the rule on the way."""
