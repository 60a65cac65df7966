apiVersion: v2
name: kvregistry
description: The registry, and for each namespace of engines a feed that labels their pods
version: 0.1.0
kubeVersion: ">=1.30.0-0"
