"""`fulmen check`: every kernel family against float64 on the device present, and beside torch.

command runs and reports, rule is the accuracy rule, and trials lists what the other files make.
"""
