# Sourced by the other scripts here.

# Makes the virtual environment $1, with a CPU build of torch where that is all it needs.
with_torch() {
    local pip="$1/bin/pip" python="${PYTHON:-python3}"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 15))' || {
        echo "lit_ctg needs Python 3.15 or newer. Name one with PYTHON=/path/to/python." >&2
        exit 1
    }
    [ -x "$pip" ] || "$python" -m venv "$1"
    "$1/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 15))' || {
        echo "$1 has an older Python than 3.15. Delete that folder, and run this again." >&2
        exit 1
    }
    # On Linux, PyPI's torch brings several GB of CUDA libraries. With no GPU, try PyTorch's own CPU build first.
    if ! "$pip" show --quiet torch 2>/dev/null && [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
        "$pip" install --quiet --retries 0 --index-url https://download.pytorch.org/whl/cpu 'torch>=2.16' 2>/dev/null ||
            echo "No CPU build of torch could be had, so the usual one is installed."
    fi
}

# Installs the project into .venv, with the extras in $1.
set_up() {
    local stamp=".venv/installed-${1:-base}.toml"
    cmp -s pyproject.toml "$stamp" && return
    echo "Installing into .venv. The first time, this takes a few minutes."
    with_torch .venv
    .venv/bin/pip install --quiet --editable ".${1:+[$1]}"
    cp pyproject.toml "$stamp"
}

# Gives the virtual environment $1 spaCy's English model.
with_english() {
    local python="$1/bin/python" folder
    "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("en_core_web_sm"))' && return
    if command -v micromamba >/dev/null; then
        folder="$(cd "$1" && pwd)/spacy-model"
        micromamba create --yes --quiet --prefix "$folder" --no-deps -c conda-forge spacy-model-en_core_web_sm
        echo "$folder" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/spacy-model.pth"
    else
        "$python" -m spacy download en_core_web_sm
    fi
}
