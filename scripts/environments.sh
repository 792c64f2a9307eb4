# Sourced by the other scripts. Each function makes a git-ignored environment if need be, and prints its Python.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Packages are installed without byte code, which is quicker, so Python must be free to write what it imports.
unset PYTHONDONTWRITEBYTECODE

# find_python VERSION...: the first of these versions on PATH or in pyenv, or else the first from conda-forge.
find_python() {
  local version candidate
  for version in "$@"; do
    for candidate in python3 "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
      "$root/.venv-python$version/bin/python"; do
      if "$candidate" -c "import sys, ensurepip; sys.exit(not sys.version.startswith('$version.'))" 2>/dev/null; then
        "$candidate" -c "import sys; print(sys.executable)"
        return
      fi
    done
  done
  if ! command -v micromamba >/dev/null; then
    echo "This needs one of the Python versions $*, with venv. Install one, or install micromamba." >&2
    return 1
  fi
  micromamba create -q -y -p "$root/.venv-python$1" -c conda-forge "python=$1" pip >&2 || return
  echo "$root/.venv-python$1/bin/python"
}

# environment NAME "PYTHON VERSIONS" INSTALLER ARGUMENT...: updated when this file or pyproject.toml changes.
environment() {
  local directory=$root/.venv-$1 versions=$2 installer=$3 python wanted
  shift 3
  wanted=$({ echo "$root"; cat "$root/scripts/environments.sh" "$root/pyproject.toml"; } | cksum)
  if [[ $(cat "$directory/installed" 2>/dev/null) != "$wanted" || ! -x $directory/bin/python ]]; then
    echo "Setting up ${directory##*/}. This happens once." >&2
    if [[ ! -f $directory/installed || ! -x $directory/bin/python ]]; then
      # shellcheck disable=SC2086
      python=$(find_python $versions) || return
      "$python" -m venv --clear "$directory" >&2 || return
    fi
    "$installer" "$directory/bin/python" "$@" >&2 || return
    echo "$wanted" >"$directory/installed"
  fi
  echo "$directory/bin/python"
}

# install_packages PYTHON PIP_ARGUMENT...
install_packages() {
  "$1" -m pip install -q --no-compile --disable-pip-version-check "${@:2}"
}

# install_beside PYTHON REQUIREMENT...: the project, as a user adds it to the packages that they have.
install_beside() {
  local advised
  install_packages "$@" || return
  install_packages "$1" -e "$root[test,benchmarks]" || return
  advised=$("$1" -c "from resilient_tf.installation import install_command; print(install_command('gcsfs'))") || return
  eval "$advised -q --no-compile --disable-pip-version-check"
}

recent_pythons="3.11 3.12 3.13 3.10"

tensorflow_environment() {
  local addons="tensorflow-recommenders-addons==0.7.2; sys_platform == 'linux' and platform_machine == 'x86_64'"
  case $1 in
    newest) environment newest "$recent_pythons" install_beside tensorflow tensorboard pyarrow ;;
    2.15) environment 2.15 "3.11 3.10 3.9" install_beside "tensorflow==2.15.*" "$addons" ;;
    1.15) environment 1.15 "3.7" install_beside "tensorflow==1.15.5" "protobuf<3.21" ;;
    *) echo "There is no TensorFlow '$1' to choose. The choices are newest, 2.15 and 1.15." >&2; return 2 ;;
  esac
}

emulator_environment() {
  environment emulators "$recent_pythons" install_packages gcp-storage-emulator "moto[server]"
}

# minio_server: prints the path of a real S3 server from conda-forge, or nothing if it cannot be had.
minio_server() {
  local program=$root/.venv-minio/bin/minio
  if [[ ! -x $program ]] && command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$root/.venv-minio" -c conda-forge minio-server >&2 || true
  fi
  if [[ -x $program ]]; then echo "$program"; fi
}
