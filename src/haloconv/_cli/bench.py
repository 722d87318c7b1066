"""`haloconv bench`, on layers or on whole models."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from haloconv._bench import case_files, ggml_logs, harness, runner
from haloconv._bench.cases import MODES
from haloconv._bench.jobs import default_cases, default_mode, list_jobs, require_room
from haloconv._bench.machine import Machine, installed, open_machine
from haloconv._bench.models import cases as model_cases
from haloconv._bench.models.results import ModelRun
from haloconv._bench.report import titled
from haloconv._bench.results import COLUMNS, LayerRun, Result
from haloconv._bench.roofline import measure_roofline
from haloconv._cli.console import progress, stderr, stdout, warn
from haloconv._cli.options import CASES_HELP, DeviceOption, ModeOption, chosen_modes, chosen_names, compile_ahead
from haloconv._core.errors import ArgumentError, one_of

_MODELS_HELP = f"Or whole models ({', '.join(model_cases.MODELS)}), as {model_cases.FORM}."


def bench(
    cases: Annotated[list[str] | None, typer.Argument(help=f"{CASES_HELP} {_MODELS_HELP}")] = None,
    mode: ModeOption = None,
    device: DeviceOption = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help="Who runs beside haloconv: cudnn, cublas, onednn, onnxruntime, ncnn, im2col, plain, or none. "
            "For models: "
            f"{', '.join(model_cases.CONTENDERS)}. Default: all that can.",
        ),
    ] = None,
    format: Annotated[str, typer.Option(metavar="table|ggml", help="What to print.")] = "table",
    output: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Also write a .csv, .json, .png, .svg or .pdf file. May be repeated."),
    ] = None,
) -> None:
    """Time haloconv beside its peers, and check every result.

    With no CASES it runs a selection that takes about a minute.
    """
    arguments, outputs = cases or [], output or []
    are_models = any(argument.startswith(model_cases.PREFIX) for argument in arguments)
    suffixes = harness.DATA_SUFFIXES + (() if are_models else harness.PLOT_SUFFIXES)
    harness.validate_outputs(outputs, _input_paths(arguments), suffixes, "models" if are_models else "layers")
    run = (_bench_models if are_models else _bench_layers)(arguments, mode or [], device, against, format, outputs)
    for failure in run.failures():
        stderr.print(f"Failed: {failure}")
    raise typer.Exit(1 if run.failures() else 0)


def _bench_layers(
    arguments: list[str], mode: list[str], device: str | None, against: list[str] | None, form: str, outputs: list[Path]
) -> LayerRun:
    as_ggml, modes = one_of("--format", form, ("table", "ggml")) == "ggml", chosen_modes(mode)
    cases = case_files.load(arguments, warn)
    machine = open_machine(device, warn)
    contenders = _contenders(against or (["none"] if as_ggml and not outputs else None), machine)
    cases = cases or (case_files.suite("ggml") if as_ggml else default_cases(machine))
    kind = machine.processor.kind
    jobs = list_jobs(cases, modes, MODES["fp32"] if as_ggml else default_mode(kind), kind, warn)
    require_room(jobs, machine)
    if as_ggml:
        for job in jobs:
            ggml_logs.ggml_call(*job)  # raises now, not after the timing

    def show(result: Result) -> None:
        case, ours = result.case, result.ours
        advance()
        stdout.print(ggml_logs.ggml_line(case, result.mode, ours.calls, ours.seconds) if as_ggml else result.lines())

    compile_ahead(jobs, machine, contenders)
    run = LayerRun(machine.name, machine.versions(), measure_roofline((mode for _, mode in jobs), machine))
    (stderr if as_ggml else stdout).print(run.preamble(), soft_wrap=False)
    with progress("Timing", len(jobs)) as advance:
        for title, table in itertools.groupby(jobs, key=lambda job: (job[0].suite, job[0].op, job[1].name)):
            if not as_ggml:
                stdout.print(COLUMNS.heading(titled(*title)))
            results = (runner.measure(*job, machine, contenders, run.roofline) for job in table)
            run.add_table(results, show, [path for path in outputs if not harness.is_plot(path)])
    if not as_ggml:
        stdout.print("", run.summary_table(), sep="\n", soft_wrap=False)
    for path in filter(harness.is_plot, outputs):
        from haloconv._bench.plot import draw  # Matplotlib is optional

        draw(run).savefig(path)
    return run


def _bench_models(
    arguments: list[str], mode: list[str], device: str | None, against: list[str] | None, form: str, outputs: list[Path]
) -> ModelRun:
    one_of("for models, --format", form, ("table",))
    modes = chosen_names("for models, --mode", mode, (*model_cases.MODES, "all"))
    names = chosen_names(
        "for models, --against", against or [*model_cases.CONTENDERS], (*model_cases.CONTENDERS, "none")
    )
    machine = open_machine(device, warn)
    if machine.adapter is not None:
        raise ArgumentError(f"for models, --device {device} must be cpu or cuda, where PyTorch runs")
    cases = [case for argument in arguments for case in model_cases.parse(argument, machine.device.kind)]
    modes = [*model_cases.MODES] if "all" in modes else modes

    from haloconv._bench.models.runner import measure  # it imports PyTorch, which is optional

    versions = machine.versions() | {case.model.package: installed(case.model.package) for case in cases}
    run = ModelRun(machine.name, versions)
    stdout.print(run.preamble())
    for case in cases:
        for name in modes or [case.model.gpu_mode if machine.is_cuda else "fp32"]:
            for result in measure(case, MODES[name], machine, model_cases.contenders(names), stderr.print):
                run.add_table([result], lambda result: stdout.print(result.lines()), outputs)
    return run


def _contenders(values: Sequence[str] | None, machine: Machine) -> Sequence[str]:
    present = runner.contenders(machine)
    if values is None:
        return present
    option = f"on {machine.processor}{'' if machine.torch else ' without PyTorch'}, --against"
    return [name for name in chosen_names(option, values, (*present, "none")) if name != "none"]


def _input_paths(arguments: Sequence[str]) -> list[Path]:
    """What no output may overwrite. Standard input counts, as it may be redirected from a file."""
    paths = (case_files.input_path("/dev/stdin" if argument == "-" else argument) for argument in arguments)
    return [*case_files.SUITE_FILES.values(), *filter(None, paths)]
