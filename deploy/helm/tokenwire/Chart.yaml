apiVersion: v2
name: tokenwire
description: An OpenAI-compatible RL rollout server with exact token IDs
type: application
version: 0.1.0
appVersion: 0.1.0
# gRPC probes are stable from here on.
kubeVersion: ">=1.27.0-0"
