# The account that the pipelines' pods run as. Firstlight calls no Kubernetes API: these rights are Kubeflow's needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: firstlight-pipeline
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: firstlight-pipeline
rules:
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [get]}
  - {apiGroups: [""], resources: [pods, configmaps, persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [mlpipeline-minio-artifact], verbs: [get]}
  - {apiGroups: [pipelines.kubeflow.org], resources: [runs, experiments, pipelines], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: firstlight-pipeline
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: firstlight-pipeline}
subjects: [{kind: ServiceAccount, name: firstlight-pipeline}]
