"""Firstlight's Kubeflow components and pipelines. `firstlight pipeline compile` turns them into YAML."""
