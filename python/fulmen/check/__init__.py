"""`fulmen check`: every kernel family against float64 on the device present, and beside torch.

`command` runs the trials and prints the report, `trials` lists them, and `rule` judges them. The
other modules make the trials of one operation each.
"""
