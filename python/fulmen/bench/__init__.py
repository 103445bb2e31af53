"""Benchmarks of Fulmen beside its peers.

What to run:    shapes, suites
How it is run:  inputs, contenders, check, timing, attention, machine (these need torch)
What came out:  records, tables, chart
"""
