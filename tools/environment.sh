# Sourced by tools/quickstart and tools/test: makes .venv and installs the project, with the extras in $1.

set_up() {
    local target=".${1:+[$1]}" python="${PYTHON:-python3}" stamp
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "lit_ctg needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
        exit 1
    }
    [ -x .venv/bin/pip ] || "$python" -m venv .venv
    stamp=".venv/installed-${1:-base}.toml"
    cmp -s pyproject.toml "$stamp" && return
    echo "Installing into .venv. The first time, this takes a few minutes."
    if ! .venv/bin/pip show --quiet torch 2>/dev/null; then
        # On Linux, PyPI's torch brings several GB of CUDA libraries. With no GPU, look for a CPU build first:
        # wherever pip already looks, and then on PyTorch's own index.
        if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
            .venv/bin/pip install --quiet 'torch==2.13.0+cpu' 2>/dev/null ||
                .venv/bin/pip install --quiet --retries 1 --index-url https://download.pytorch.org/whl/cpu 'torch==2.13.0' ||
                echo "No CPU build of torch could be had, so the usual one is installed."
        fi
    fi
    .venv/bin/pip install --quiet --editable "$target" 'torch==2.13.0'
    cp pyproject.toml "$stamp"
}
