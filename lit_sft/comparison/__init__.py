"""Comparing results: which settings differ, and whether scores differ by more than noise."""
