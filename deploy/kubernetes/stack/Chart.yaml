apiVersion: v2
name: stack
description: Prefill and decode engines under the agent, and a router that finds them by label
version: 0.1.0
kubeVersion: ">=1.30.0-0"
