"""Fails when ptxas serialised wgmma, ignored setmaxnreg, warned, or spilled without leave.

It reads the reports that a build with FULMEN_PTXAS_REPORTS=ON keeps beside its object files.
"""

import argparse
import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

ALLOWED_SPILLS = Path(__file__).with_name("allowed_spills.txt")

# The C75xx messages say that ptxas serialised wgmma, added a fence or wait, or ignored setmaxnreg.
_COMPLAINT = re.compile(r"Potential Performance Loss|\(C75\d\d\)|setmaxnreg.*ignored|\bwarning\b")
_SPILL = re.compile(r"Function properties for (\S+)\s+\d+ bytes stack frame, (\d+) bytes spill st")
_ALLOWANCE = re.compile(r"(\S+)\s+(\d+)\s+\S.*")


@dataclass(frozen=True)
class Allowance:
    pattern: str
    most_bytes: int


def parse_allowances(text: str) -> list[Allowance]:
    allowances = []
    for line in map(str.strip, text.splitlines()):
        if not line or line.startswith("#"):
            continue
        match = _ALLOWANCE.fullmatch(line)
        if match is None:
            raise ValueError(f"an allowed spill needs a pattern, bytes and a reason; got {line!r}")
        allowances.append(Allowance(match[1], int(match[2])))
    return allowances


def problems_in(source_name: str, report: str, allowances: Sequence[Allowance]) -> Iterator[str]:
    yield from (line.strip() for line in report.splitlines() if _COMPLAINT.search(line))
    allowed = max(
        (entry.most_bytes for entry in allowances if fnmatchcase(source_name, entry.pattern)),
        default=0,
    )
    for function, spilled in _SPILL.findall(report):
        if int(spilled) > allowed:
            yield f"{spilled} bytes of spill stores, where {allowed} are allowed, in {function}"


def report_paths(build_dir: Path) -> Iterator[tuple[str, Path]]:
    """The name of each GPU source in the library, and where its report belongs.

    The list comes from the build and not from the disk, so that a missing report is noticed and
    one left by a deleted source is not.
    """
    for entry in json.loads((build_dir / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.suffix != ".cu":
            continue
        command = shlex.split(entry["command"])
        target = Path(entry["directory"], command[command.index("-o") + 1])
        if target.resolve().is_relative_to(build_dir.resolve() / "src"):
            yield source.name, target.with_name(target.name + ".ptxas")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build_dir", type=Path)
    parser.add_argument("--allowed", type=Path, default=ALLOWED_SPILLS, help="the allowed spills")
    options = parser.parse_args(arguments)
    try:
        allowances = parse_allowances(options.allowed.read_text())
        reports = {path: (name, path.read_text()) for name, path in report_paths(options.build_dir)}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    functions = sum(len(_SPILL.findall(report)) for _, report in reports.values())
    if functions == 0:
        parser.error(f"{options.build_dir} has no report on any kernel")
    problems = [
        f"{name}: {problem}"
        for name, report in reports.values()
        for problem in problems_in(name, report, allowances)
    ]
    for problem in problems:
        print(problem)
    print(f"ptxas: {functions} functions in {len(reports)} files, {len(problems)} problems")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
