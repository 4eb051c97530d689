#!/usr/bin/env bash
# Prints deploy/kubernetes.yaml, which is the chart with its default values. It needs helm.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cat << 'END'
# The Helm chart with its default values, for a cluster without Helm. See docs/kubernetes.md.
# scripts/render_manifest.sh writes this file.
apiVersion: v1
kind: Namespace
metadata:
  name: gpucache
  labels: {pod-security.kubernetes.io/enforce: privileged}
END
helm template gpucache deploy/helm/gpucache --namespace gpucache | sed '/^$/d'
