# Sourced by the other scripts. Builds .venv from requirements.lock when it is missing or stale,
# and sets $root and $venv. Messages go to standard error, so that --json output stays clean.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

find_python() {
    local candidate
    local candidates=(
        ${OUTLAST_PYTHON:+"$OUTLAST_PYTHON"}
        python3.12
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python
        "$(uv python find --system 3.12 2>/dev/null || true)"
        "${MAMBA_ROOT_PREFIX:-$HOME/micromamba}"/envs/*/bin/python3.12
        "$HOME"/.local/share/mamba/envs/*/bin/python3.12
        python3.13
        python3
    )
    for candidate in "${candidates[@]}"; do
        if is_recent_python "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    cat >&2 <<'MESSAGE'
Outlast needs Python 3.12 or later, and none was found. Any of these installs one:
    uv python install 3.12
    pyenv install 3.12
    micromamba create -n python312 -c conda-forge python=3.12
Then run this command again, or set OUTLAST_PYTHON to the interpreter's path.
MESSAGE
    return 2
}

build_venv() {
    local python
    if ! is_recent_python "$venv/bin/python"; then
        python=$(find_python) || return
        "$python" -m venv --clear "$venv" || return
    fi
    echo "Installing into $venv (once; PyTorch is about 3 GB)"
    "$venv/bin/python" -m pip install --quiet "$(grep '^uv==' "$root/requirements.lock")" || return
    # Without compiled bytecode, Megatron's first import takes half a minute in every rank.
    local what=(--quiet --no-deps -r "$root/requirements.lock" -e "$root")
    if ! "$venv/bin/uv" pip install --python "$venv/bin/python" --compile-bytecode "${what[@]}"; then
        echo "uv failed; trying pip, which is slower but follows pip's own configuration"
        "$venv/bin/python" -m pip install "${what[@]}"
    fi
}

wanted=$(cat "$root/requirements.lock" "$root/pyproject.toml" <(echo "$root") | cksum)
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    build_venv >&2 </dev/null || exit
    echo "$wanted" >"$venv/installed"
fi
