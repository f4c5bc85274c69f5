#!/usr/bin/env bash
# Builds run_program against the header and the library of the installed runtime: build.sh [OUTPUT]
set -euo pipefail
runtime=$("${PYTHON:-python}" -c 'import graph_quant_runtime as rt; print(rt.__path__[0])')
"${CC:-cc}" -std=c99 -Wall -pedantic "$(dirname "$0")/run_program.c" -o "${1:-run_program}" \
  -I"$runtime/include" -L"$runtime" -Wl,-rpath,"$runtime" -lgraph_quant
