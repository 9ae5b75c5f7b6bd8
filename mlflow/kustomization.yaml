apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: mlflow-settings
    envs: [server.env]
  - name: mlflow-auth
    files: [basic_auth.ini]
