#!/bin/bash
# Usage: system_packages.sh PACKAGE...
# Installs those of the named Debian packages whose tools are missing. A tool from another source counts as present.
set -euo pipefail

python=${PYTHON:-python3}
has_header() { echo "#include <$1>" | "${CXX:-g++}" -x c++ -E - -o /dev/null; }

present() {
  case $1 in
    g++) command -v "${CXX:-g++}" ;;
    python3-venv) "$python" -c 'import ensurepip' ;;
    python3-dev) "$python" -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")' ;;
    libgtest-dev) has_header gtest/gtest.h ;;
    libgmock-dev) has_header gmock/gmock.h ;;
    libbenchmark-dev) has_header benchmark/benchmark.h ;;
    libclang-rt-19-dev) compgen -G "$(clang-19 -print-resource-dir)/lib/*/libclang_rt.fuzzer*" ;;
    llvm-19) command -v llvm-symbolizer-19 ;;
    *) command -v "$1" ;;
  esac
}

missing=()
for package in "$@"; do
  present "$package" &>/dev/null || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo "${as_root[@]}")
if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]}" >/dev/null; then
  echo "Missing, under their Debian names: ${missing[*]}. Install them, then run this again." >&2
  exit 1
fi
echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
