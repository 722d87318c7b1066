"""The benchmark and the checks behind the command line. Each module uses only those before it.

cases, case_files   what to run: layers, modes, suites and users' files
machine, workload   where to run it, and the arrays
peers               the other libraries' ways to the same result
verify, timing      the element-wise check, and the clock
roofline, results   the ceilings, and what a run found
runner              one measurement from start to end
report, save, plot  results for people and for programs
models/             whole networks in PyTorch
"""
