# Sourced by the scripts that build and test: moves to the project's root and names what tools/setup installs.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Gigabytes, so every checkout shares them.
downloads=${XDG_DATA_HOME:-$HOME/.local/share}/mpc
python=${PYTHON:-$downloads/venv/bin/python}

# tools/setup compiles no bytecode, since the tests import little of what it installs. Python must keep what it
# compiles, then, or each process compiles PyTorch again.
unset PYTHONDONTWRITEBYTECODE

announce() {
    printf '\n== %s\n' "$*" >&2
}

# What tools/setup chose, for another build folder. Empty for the default.
configured_toolkit() {
    meson configure build | awk '$1 == "toolkit" && $2 ~ /^\// { print $2 }'
}
