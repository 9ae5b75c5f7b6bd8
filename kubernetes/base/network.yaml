# The server answers this namespace, and those labelled firstlight/client=true: your site's, your Prometheus's.
# It calls nothing. If you set serving.ranker_url, allow that address and DNS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: firstlight
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: firstlight}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {firstlight/client: "true"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: http}]
      from: [{podSelector: {}}]
