"""The benchmark and the checks behind the command line. Each module uses only those before it.

cases               what to run: layers, operations and modes
case_files          suites and users' files, through case_tables, ggml_logs and case_text
machine, workload   where to run it, and the arrays
peers               the other libraries' ways to the same result
exact, verify       the float64 result, and the element-wise check
timing              the clock
roofline, results   the ceilings, and what a run found
jobs, runner        what a run covers, and one measurement from start to end
report, save, plot  results for people and for programs
models/             whole networks in PyTorch
"""
