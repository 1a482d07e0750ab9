# What the checks for other systems share. Toolchains are kept in $TLSTORE_TOOLS, or else in build/tools.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${VENV:-$PWD/.venv}/bin/python
tools=${TLSTORE_TOOLS:-$PWD/build/tools}

# need ADVICE COMMAND...
need() {
    local command
    for command in "${@:2}"; do
        command -v "$command" > /dev/null || { echo "$command is missing: $1" >&2; exit 1; }
    done
}

# foreign_python PLATFORM FOLDER
foreign_python() {
    need "install it from conda-forge or your package manager" micromamba
    micromamba create --quiet --yes --prefix "$2" --platform "$1" --channel conda-forge python=3.12 > /dev/null
}

# host_tool PACKAGE: installs it in a virtual environment of its own, "$tools/PACKAGE".
host_tool() {
    [ -e "$tools/$1/installed" ] && return
    "$python" -m venv "$tools/$1"
    "$tools/$1/bin/pip" install --quiet --disable-pip-version-check "$1"
    touch "$tools/$1/installed"
}

# Prints the native modules, such as tlstore/_fastmerge, once each has its C file under build/cython.
modules() {
    "$python" setup.py --quiet --name > /dev/null
    find tlstore -name '*.pyx' | sed 's/\.pyx$//'
}
