# shellcheck shell=bash
# How ./run and .ci/run get their tools. System packages are installed only as root; everything
# else goes into .venv. Each function returns at once when its work is already done.

apt_lists_are_fresh=false

say() { echo "==> $*" >&2; }
die() { echo "run: $*" >&2 && exit 2; }
has() { command -v "$1" >/dev/null; }

# Installs Debian packages where that is possible. Callers have another way where it isn't.
want_system_packages() {
  ((EUID == 0)) && has apt-get || return 0
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  say "Installing ${missing[*]}"
  $apt_lists_are_fresh || apt-get update -qq >&2 || true
  apt_lists_are_fresh=true
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2 ||
    say "Couldn't install ${missing[*]}; going on without"
}

# Whether the interpreter $1 is at least Python 3.$2, and can make a venv and build a module.
python_is_usable() {
  "$1" - "$2" 2>/dev/null <<'EOF'
import ensurepip, os, sys, sysconfig
has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
sys.exit(0 if has_headers and sys.version_info >= (3, int(sys.argv[1])) else 1)
EOF
}

# Prefers 3.12 or newer, because a wheel built with it serves every later Python too.
find_python() {
  local minor candidate candidates=(python3 python3.{12,13,14,11,10})
  candidates+=("${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[0-9].*/bin/python3)
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for minor in 12 10; do
    for candidate in "${candidates[@]}"; do
      python_is_usable "$candidate" "$minor" && echo "$candidate" && return
    done
  done
  return 1
}

need_venv() {
  [[ -x .venv/bin/pip ]] && return
  local python
  find_python >/dev/null || want_system_packages python3-dev python3-venv
  python=$(find_python) ||
    die "needs Python 3.10 or newer with its headers and venv (Debian: python3-dev python3-venv)"
  say "Making .venv from $python"
  "$python" -m venv .venv
  hash -r
}

# uv installs in a fraction of pip's time, but doesn't read pip's settings, so it is given the two
# that a mirror needs. It installs into `venv`, or by default into .venv.
pip_install() {
  need_venv
  [[ -x .venv/bin/uv ]] || .venv/bin/python -m pip install --quiet --disable-pip-version-check uv >&2
  local index certificates
  index=${UV_DEFAULT_INDEX:-${PIP_INDEX_URL:-$(pip_setting index-url)}}
  certificates=${SSL_CERT_FILE:-${PIP_CERT:-$(pip_setting cert)}}
  env ${index:+"UV_DEFAULT_INDEX=$index"} ${certificates:+"SSL_CERT_FILE=$certificates"} \
    "UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-180}" \
    .venv/bin/uv pip install --quiet --python "${venv:-.venv}" "$@" >&2
  hash -r
}

pip_setting() { .venv/bin/python -m pip config get "global.$1" 2>/dev/null || true; }

# Installs one of pyproject.toml's dependency groups, and again whenever the groups change.
# Further arguments go to the installer.
need_python_group() {
  local stamp=.venv/fulmen-$1.stamp groups
  groups=$(sed -n '/^\[dependency-groups\]/,/^$/p' pyproject.toml)
  [[ -f $stamp && $(<"$stamp") == "$groups" ]] && return
  need_venv
  say "Installing the Python packages of group '$1' into .venv"
  pip_install --group "$@"
  echo "$groups" >"$stamp"
}

need_test_tools() {
  need_python_group test
  need_python_group test-data --no-deps
  want_system_packages libgtest-dev libgmock-dev
}

need_build_tools() {
  has "${CXX:-c++}" || want_system_packages g++
  has "${CXX:-c++}" || die "needs a C++20 compiler, such as GCC 12"
  need_python_group build
  want_system_packages ccache libhwy-dev nlohmann-json3-dev
  want_headers hwy/highway.h libhwy-dev
  want_headers nlohmann/json.hpp nlohmann-json3-dev
}

# Without root, unpacks the Debian package $2 into .venv. Where that fails too, CMake downloads it.
want_headers() {
  [[ -f /usr/include/$1 || -f .venv/usr/include/$1 ]] || ! has apt-get ||
    (cd .venv && apt-get download -qq "$2" && dpkg-deb --extract "$2"_*.deb . && rm "$2"_*.deb) >&2 ||
    say "Couldn't unpack $2; going on without"
}

# Each release of clang-format lays code out differently, so the version is fixed.
need_formatters() {
  need_python_group format
  [[ $(clang-format --version 2>/dev/null) == *"version 14."* ]] || pip_install 'clang-format==14.*'
}

need_linters() {
  need_python_group lint
  need_formatters
  has clang-tidy || want_system_packages clang-tidy
  has clang-tidy || pip_install clang-tidy
  has shellcheck || want_system_packages shellcheck
}
