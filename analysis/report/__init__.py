"""Figures, tables and pages made from findings."""
