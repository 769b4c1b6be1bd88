#!/bin/sh
# Installs the interpreter's Python packages. Only wheels are taken, so no package's build script runs.
set -eu

PIP_INDEX_URL=$(cat /builder/index-url) pip install --no-deps --ignore-installed --only-binary :all: --no-cache-dir \
    --no-compile --progress-bar off --cert /builder/certificates.pem --requirement /builder/requirements.txt
# Work done now is not repeated by every sandbox. The packages' own tests are seldom imported.
python3 -m compileall -qq -j 0 -x '/tests?/' /usr/local/lib/python3* || true
python3 -c 'import matplotlib.font_manager'
