"""A C program and the Python path, each on the mock driver, make the same launches."""

import functools
import re
import sys

import c_programs
import pytest
import python_launches
from c_programs import c_problem, export, launches_in, on_mock, run, statuses_in
from python_launches import ADDRESSES, JOBS, STREAM

from haloconv._bench.cases import MODES

RUN_JOB = """
static void run_job(haloconv_problem problem, uintptr_t filter) {
  const haloconv_plan* plan;
  const haloconv_status status = haloconv_find(bundle, &problem, &plan);
  if (status) return show(status);
  printf("job %zu %zu\\n", haloconv_workspace_bytes(plan, 0), haloconv_packed_bytes(plan));
  haloconv_arrays arrays = {AT_input, (void*)filter, NULL, problem.bias ? AT_bias : NULL,
      problem.residual ? AT_residual : NULL, AT_output, AT_workspace, haloconv_workspace_bytes(plan, 0)};
  must(haloconv_run(plan, &arrays, STREAM));
  if (!haloconv_packed_bytes(plan)) return;
  must(haloconv_pack(plan, arrays.filter, AT_packed, STREAM));
  arrays.filter = NULL, arrays.packed_filter = AT_packed, arrays.workspace_bytes = haloconv_workspace_bytes(plan, 1);
  must(haloconv_run(plan, &arrays, STREAM));
}
"""
OPEN = "must(haloconv_open_file(arguments[1], 0, &bundle));"


def c_jobs(jobs):
    """The function `run_jobs`."""
    constants = {f"AT_{name}": address for name, address in ADDRESSES.items()} | {"STREAM": STREAM}
    defines = "".join(f"#define {name} (void*){value}\n" for name, value in constants.items())
    calls = "".join(
        f"run_job((haloconv_problem){c_problem(job.case, MODES[job.mode], *job[2:])}, {job.weight_address});\n"
        for job in jobs
    )
    return f"#include <stdint.h>\n{defines}{RUN_JOB}static void* run_jobs(void* unused) {{\n{calls}return NULL;\n}}"


@functools.cache
def caller(card):
    return c_programs.program(OPEN + "run_jobs(NULL);", c_jobs(JOBS[card].values()))


@pytest.fixture(scope="module", params=JOBS)
def exported(request, tmp_path_factory):
    """A card, and a bundle that has its jobs by way of the log of a run that lacked them."""
    card, folder = request.param, tmp_path_factory.mktemp("export")
    with c_programs.without_nvrtc():
        assert export("1 1 1 1 1 1 1 0 1 1 1", f"--card={card}", f"--output={folder}") == 0
    log = run(caller(card), folder / "haloconv.bundle", env=on_mock(card)).stdout
    assert [status for status, _ in statuses_in(log)] == [1] * len(JOBS[card]) and not launches_in(log)
    (folder / "log.txt").write_text(log)
    assert export(folder / "log.txt", f"--card={card}", f"--output={folder}") == 0
    return card, folder / "haloconv.bundle"


def by_job(card, text):
    return dict(zip(JOBS[card], text.split("job ")[1:], strict=True))


@pytest.fixture(scope="module")
def from_python(exported):
    """Its token, and each job's output."""
    text = run(sys.executable, python_launches.__file__, exported[0], env=on_mock(exported[0])).stdout
    return text.split()[1], by_job(exported[0], text)


def test_launches_are_pythons_byte_for_byte(exported, from_python):
    (card, bundle), (token, expected) = exported, from_python
    tokens = []
    for name, text in by_job(card, run(caller(card), bundle, env=on_mock(card)).stdout).items():
        assert text.splitlines()[0] == expected[name].splitlines()[0], name  # scratch and packed bytes
        assert launches_in(text), name
        for ours, pythons in zip(launches_in(text), launches_in(expected[name]), strict=True):
            for at in (match.start() for match in re.finditer(token, pythons.parameter)):
                tokens.append(ours.parameter[at : at + 16])
                ours = ours._replace(parameter=ours.parameter[:at] + token + ours.parameter[at + 16 :])
            assert ours == pythons and len(ours.parameter) > 64, name
    assert len(set(tokens)) == len(tokens) > 1 and "0" * 16 not in tokens


def test_the_jobs_have_every_kind_of_launch(exported, from_python):
    """So that a change in the planner cannot hollow out the comparison."""
    names = {
        job: [each.name.removeprefix("haloconv_") for each in launches_in(text)] for job, text in from_python[1].items()
    }
    assert names["stream-K"] == ["halo", "pack", "halo"]
    assert names["large filter"] == ["pack", "halo"] * 2
    if exported[0] == "h100":
        assert {"channels_last", "join_parts"} < set(names["copies and join"])
        assert names["picked"] == ["halo"] and names["ragged"] == ["pack", "halo"]
        assert names["slices"].count("join_parts") > 1
        assert names["copied input"] == ["channels_last", "halo"]
        assert len(names["parts"]) > 1 and names["idle taps"][0] == "pack"
        assert names["regrouped"].count("pack") == 2 < len(names["regrouped"]) / 2


def test_with_fewer_sms_no_block_waits_for_another(exported, from_python):
    (card, bundle), (token, expected) = exported, from_python
    at = launches_in(expected["stream-K"])[0].parameter.index(token)

    def halo_launch(sms):
        launch = launches_in(by_job(card, run(caller(card), bundle, env=on_mock(card, sms)).stdout)["stream-K"])[-1]
        return launch.code, int.from_bytes(bytes.fromhex(launch.parameter[at - 16 : at]), "little")

    planned = c_programs.CARDS[card].sms
    code, shared_tiles = halo_launch(planned)  # the field before the token
    assert shared_tiles > 0 and halo_launch(planned + 1) == (code, shared_tiles)
    assert halo_launch(planned - 1) == halo_launch(1) == (code, 0)


def test_threads_share_a_bundle(exported, from_python):
    (card, bundle), token = exported, from_python[0]
    body = """pthread_t threads[4];
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, run_jobs, NULL);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);"""
    program = c_programs.program(OPEN + body, c_jobs([JOBS[card]["stream-K"]] * 20), ("-fsanitize=thread",))
    launches = launches_in(run(program, bundle, env=on_mock(card)).stdout)
    expected = launches_in(from_python[1]["stream-K"])
    patterns = [re.compile(" ".join(launch).replace(token, "[0-9a-f]{16}")) for launch in expected]
    assert len(launches) == 80 * len(expected)
    assert all(any(pattern.fullmatch(" ".join(launch)) for pattern in patterns) for launch in launches)
    assert len({launch for launch in launches if launch.name == "haloconv_halo"}) == 160


def test_the_first_example_launches(tmp_path):
    """The mock runs nothing, so the output keeps its ones."""
    program, arguments = c_programs.first_example()
    with c_programs.without_nvrtc():
        assert export(*arguments, "--card=a100", f"--output={tmp_path}") == 0
    out = run(program, tmp_path / "haloconv.bundle", env=on_mock("a100"), status=1).stdout
    assert launches_in(out) and out.endswith("The corner is 1, and should be 257.\n")
