"""Turns the JSON in benchmarks/results/ into the tables and the chart that publish.py places."""
