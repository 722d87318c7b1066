"""The generators of machine code. A routine is a function of 64-bit integers; addresses are integers too.

`name(code, *options)` emits one. Its options are the few things fixed at compile time, and never include a size.
"""
