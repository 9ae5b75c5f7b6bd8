# The alert rules and the dashboard, as ConfigMaps. Grafana's sidecar finds the dashboard by its label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: firstlight
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: firstlight-alerts
    files: [alerts.yaml]
  - name: firstlight-dashboard
    files: [firstlight.json=dashboard.json]
    options:
      labels: {grafana_dashboard: "1"}
