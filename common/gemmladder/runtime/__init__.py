"""Compiles, caches and launches what a plan asks for."""
