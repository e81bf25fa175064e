apiVersion: v2
name: tokenwire
description: An OpenAI-compatible RL rollout server with exact token IDs
type: application
version: 0.2.0
appVersion: 0.2.0
# gRPC probes are stable from here on.
kubeVersion: ">=1.27.0-0"
