"""Fits a small DSpark block drafter, and writes it in the format of `speculators`."""
