"""Benchmarks of Fulmen beside its peers.

What to run:    command, cases; shapes and suites, here for attention and in decode/ and gemm/
Who runs it:    runner, worker
How it is run:  timing, graphs, entries, plans, check, bandwidth, machine (these need torch);
                attention, inputs and contenders; decode/ and gemm/
What came out:  records, tables, chart
The server:     serve, traffic
"""
