#!/usr/bin/env bash
# Makes .venv-vllm or .venv-sglang, unless it is up to date. Usage: install_engine.sh vllm|sglang
#
# The environment holds the pins of tests/engines/ENGINE/requirements.txt. It finds everything else,
# such as torch and gpucache, in .venv, so those are installed and byte-compiled only once.
# uv installs the pins in a fraction of the CPU time that pip takes. It does not read pip's config.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

engine=${1:-}
if [[ $engine != vllm && $engine != sglang ]]; then
    echo "usage: $0 vllm|sglang" >&2
    exit 2
fi
venv=$PWD/.venv-$engine
pins=tests/engines/$engine/requirements.txt

exec 9< "$pins" # Two runs at once install one after the other.
flock 9
wanted=$({ pwd; cat "$pins" scripts/ci/install_engine.sh; } | sha256sum)
if [[ -x $venv/bin/python && $(cat "$venv/installed" 2> /dev/null) == "$wanted" ]]; then
    exec python3 scripts/run.py install
fi

echo "installing $(grep -c == "$pins") packages for $engine into $venv" >&2
python3 -m venv --clear "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
install=("$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --no-deps)
"${install[@]}" --requirement "$pins"
if [[ $engine == vllm ]]; then
    for version in 0.35 0.36; do
        echo "installing vLLM $version into $venv/$version" >&2
        "${install[@]}" --target "$venv/$version" "vllm==$version.0"
    done
fi

# This comes last, so that another process can be making .venv meanwhile.
python3 scripts/run.py install
site_packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
cat > "$(site_packages "$venv")/gpucache-tests.pth" << EOF
import site; site.addsitedir("$(site_packages .venv)")
# An engine's imports make millions of objects, which the collector would scan again and again.
import gc; gc.set_threshold(100_000)
EOF
echo "$wanted" > "$venv/installed"
