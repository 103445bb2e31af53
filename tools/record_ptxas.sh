#!/usr/bin/env bash
# A compiler launcher: runs the nvcc command it is given, and keeps what that printed to stderr in
# <object file>.ptxas for check_ptxas.py. Only warnings and errors are shown.

previous=""
for argument in "$@"; do
  [[ $previous == -o ]] && report="$argument.ptxas"
  previous=$argument
done

"$@" 2>"${report:?the command names no object file}"
status=$?
grep -Ev '^ptxas info +: (Compil|Function prop|Used |[0-9]+ bytes )|bytes stack frame' "$report" >&2
exit $status
