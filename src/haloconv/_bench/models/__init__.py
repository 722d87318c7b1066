"""Whole networks in PyTorch, beside eager mode and Inductor. Each module uses only those before it.

cases     what to run: the networks, their sizes, and the ways to run one
results   what a run found, for people and for programs
runner    one measurement from start to end
"""
