# The home holds the event log and the online store, in SQLite, which is safe among the processes of one machine only.
# So the claim is ReadWriteOnce, and every pod that mounts it selects the node labelled firstlight/home=true.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: firstlight-home
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
# The pipelines refer to this by name, so it has no generated suffix.
apiVersion: v1
kind: ConfigMap
metadata:
  name: firstlight
data:
  FIRSTLIGHT_HOME: /data/home
  FIRSTLIGHT_REGISTRY__TRACKING_URI: http://mlflow:5000
