"""Summaries, tables, figures and the HTML report of stored results."""
