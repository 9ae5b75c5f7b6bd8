# Needs two Secrets and one labelled node, which are yours to make: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: firstlight
resources:
  - namespace.yaml
  - home.yaml
  - server.yaml
  - mlflow.yaml
  - pipeline.yaml
  - network.yaml
  - ../../mlflow
images:
  - {name: firstlight-serving, newTag: 0.1.0}
  - {name: firstlight-training, newTag: 0.1.0}
