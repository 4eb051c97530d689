apiVersion: v2
name: gpucache
description: A fleet of gpucache KV-block cache servers, with a member on every GPU node
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
