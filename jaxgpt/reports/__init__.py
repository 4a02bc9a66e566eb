"""Plots and pages, from what runs and studies have stored."""
