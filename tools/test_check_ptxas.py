import json
import subprocess
from pathlib import Path

import pytest

from check_ptxas import ALLOWED_SPILLS, main, parse_allowances, problems_in

SERIALISED = (
    "ptxas info    : (C7511) Potential Performance Loss: wgmma.mma_async instructions are "
    "serialized due to insufficient register resources for the wgmma pipeline in the function 'f'"
)
COMPLAINTS = [
    SERIALISED,
    "ptxas info    : (C7517) warpgroup.wait is injected in around line 211 by compiler to allow "
    "use of registers defined by GMMA in function 'f'",
    "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to "
    "determine register count at entry.",
    'a.cu(2): warning #177-D: variable "d" was declared but never referenced',
]


def report(spilled=0):
    return (
        "ptxas info    : 0 bytes gmem\n"
        "ptxas info    : Compiling entry function 'f' for 'sm_90a'\n"
        "ptxas info    : Function properties for f\n"
        f"    256 bytes stack frame, {spilled} bytes spill stores, {spilled} bytes spill loads\n"
        "ptxas info    : Used 32 registers, used 0 barriers\n"
        "ptxas info    : Compile time = 16.262 ms\n"
    )


def write_build(folder, reports):
    """Lays out a build from {source path: its report, or None for a missing one}."""
    entries = []
    for source, text in reports.items():
        entries.append({"directory": str(folder), "file": source, "command": f"nvcc -o {source}.o"})
        path = folder / f"{source}.o.ptxas"
        path.parent.mkdir(exist_ok=True)
        if text is not None:
            path.write_text(text)
    (folder / "compile_commands.json").write_text(json.dumps(entries))
    return [str(folder)]


def test_a_clean_report_has_no_problems():
    assert list(problems_in("a.cu", report(), [])) == []


@pytest.mark.parametrize("line", COMPLAINTS)
def test_a_complaint_is_a_problem_even_where_spills_are_allowed(line):
    allowances = parse_allowances("*.cu 1000 a reason")
    assert list(problems_in("a.cu", f"{line}\n{report()}", allowances)) == [line]


@pytest.mark.parametrize(
    ("name", "spilled", "problems"),
    [("a_d256.cu", 16, 0), ("a_d256.cu", 20, 1), ("a_d128.cu", 4, 1)],
)
def test_a_spill_passes_only_within_its_allowance(name, spilled, problems):
    allowances = parse_allowances("# a comment\n\n*_d256.cu  16  outside the main loop")
    assert len(list(problems_in(name, report() + report(spilled), allowances))) == problems


def test_an_allowance_needs_a_reason():
    with pytest.raises(ValueError, match="reason"):
        parse_allowances("a.cu 16")


def test_the_committed_allowances_parse():
    parse_allowances(ALLOWED_SPILLS.read_text())


def test_a_problem_fails_the_check_and_names_its_source(tmp_path, capsys):
    assert main(write_build(tmp_path, {"src/a.cu": report(), "src/b.cu": report(8)})) == 1
    assert "b.cu: 8 bytes of spill stores" in capsys.readouterr().out


def test_tests_and_deleted_sources_are_not_checked(tmp_path):
    write_build(tmp_path, {"src/deleted.cu": report(8)})
    assert main(write_build(tmp_path, {"src/a.cu": report(), "tests/a.cu": report(8)})) == 0


@pytest.mark.parametrize(
    "reports", [{}, {"src/a.cu": ""}, {"src/a.cu": report(), "src/b.cu": None}]
)
def test_missing_reports_are_an_error(tmp_path, reports):
    with pytest.raises(SystemExit, match="2"):
        main(write_build(tmp_path, reports))


def test_the_recorder_keeps_everything_and_shows_only_complaints(tmp_path):
    text = f"{SERIALISED}\n{report()}"
    compiler = ["sh", "-c", 'printf %s "$0" >&2; exit 3', text, "-o", tmp_path / "a.o"]
    recorder = Path(__file__).with_name("record_ptxas.sh")
    result = subprocess.run([recorder, *compiler], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (3, f"{SERIALISED}\n")
    assert (tmp_path / "a.o.ptxas").read_text() == text
