"""Inputs, checks and timers, shared by the lesson scripts, the tests and the benchmarks."""
