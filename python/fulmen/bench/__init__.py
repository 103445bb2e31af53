"""Benchmarks of Fulmen beside its peers.

What to run:    command, flags, cases, shapes, draws
Who runs it:    runner, worker
How it is run:  timing, graphs, entries, plans, inputs, check, bandwidth, machine (these need torch)
What came out:  records, tables, chart, figures

attention/, decode/, delta/ and gemm/ each hold an operation's shapes, suites and contenders: Fulmen
and its peers. training/ times forward and backward passes of layers, and engine/ whole models.
"""
