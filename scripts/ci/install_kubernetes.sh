#!/usr/bin/env bash
# Installs what the release tests in tests/deploy need. Kubernetes and Helm come from micromamba,
# and join .services/path. The tools that build the image come from apt, and need root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

micromamba create --quiet --yes --prefix "$PWD/.services/kubernetes" --channel conda-forge \
    kubernetes-client kubernetes-helm kubernetes-server
mkdir -p .services/path
ln -sf ../kubernetes/bin/{helm,kubectl,kube-apiserver,kube-controller-manager,kube-scheduler} \
    .services/path/

if ((EUID == 0)) && command -v apt-get > /dev/null; then
    apt-get update --quiet
    apt-get install --quiet --yes --no-install-recommends buildah debootstrap
else
    echo "Without root and apt, the tests that need the image will skip."
fi
