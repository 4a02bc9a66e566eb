"""Sweeps and comparisons: plan, train in cohorts, and judge."""
