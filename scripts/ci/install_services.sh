#!/usr/bin/env bash
# Installs etcd, an S3 server and Prometheus with micromamba. Tests skip without them, so put
# .services/path on PATH. That folder has only those three, and none of their dependencies.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

micromamba create --quiet --yes --prefix "$PWD/.services" --channel conda-forge \
    etcd minio-server prometheus
mkdir -p .services/path
ln -sf ../bin/{etcd,minio,prometheus} .services/path/
