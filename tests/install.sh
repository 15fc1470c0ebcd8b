#!/usr/bin/env bash
# A wheel, an sdist and a git URL each install outside the checkout, and each extra works alone.
# Usage: install.sh UV PYTHON
set -euo pipefail
uv=$(realpath "$1") python=$2 root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"$uv" build --quiet --python "$python" --out-dir dist "$root"
wheel=$(echo dist/*.whl)

install() {
    rm -rf env
    "$uv" venv --quiet --python "$python" env
    "$uv" pip install --quiet --python env "$1"
}

for source in "$wheel" dist/*.tar.gz "git+file://$root"; do
    install "$source"
    env/bin/covo-fsm demo --json 2>/dev/null | env/bin/covo-fsm check -
done

while read -r extra statement; do
    install "$wheel[$extra]"
    env/bin/python -W error::ImportWarning -c "$statement"
    echo "ok: $extra"
done <<'END'
testing   import covo_fsm as c, covo_fsm.testing as t; t.check_hook(c.BaseLifecycleHook)
diagrams  import graphviz, covo_fsm.diagrams
ag-ui     from covo_fsm.integrations.agui import AGUIApp
mcp       import covo_fsm.integrations.mcp
otel      import covo_fsm.integrations.otel
postgres  from covo_fsm.stores import PostgresStore
prices    import covo_fsm as c; assert c.Spend.of('openai:gpt-5', c.Usage(9, 9)).cost > 0
temporal  import covo_fsm.integrations.temporal
END
