# Values for Airflow's official Helm chart, installed in the `firstlight` namespace. See docs/deploy.md.
airflowVersion: 3.4.1
images:
  airflow: {repository: firstlight-airflow, tag: 0.1.0}

# Tasks only import files and wait for Kubeflow, so they run in the scheduler's pod.
executor: LocalExecutor
triggerer: {enabled: false}
statsd: {enabled: false}
redis: {enabled: false}

# The chart's own database and first user have well-known passwords. Bring a database, and create users yourself.
postgresql: {enabled: false}
createUserJob: {enabled: false}
data: {metadataSecretName: airflow-database}
fernetKeySecretName: airflow-keys
apiSecretKeySecretName: airflow-keys
jwtSecretName: airflow-keys

config:
  core: {dags_folder: /data/home/dags, load_examples: "False"}
env:
  - {name: FIRSTLIGHT_PLATFORM__KUBEFLOW_CONNECTION, value: kubeflow}
extraEnvFrom: |
  - configMapRef: {name: firstlight}
secret:
  - {envName: MLFLOW_TRACKING_USERNAME, secretName: firstlight-mlflow, secretKey: username}
  - {envName: MLFLOW_TRACKING_PASSWORD, secretName: firstlight-mlflow, secretKey: password}

securityContexts:
  pod:
    runAsNonRoot: true
    runAsUser: 50000
    fsGroup: 50000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containers:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}

# Both open the home, so both run on its node, as its user.
scheduler: &on-the-home
  nodeSelector: {firstlight/home: "true"}
  extraVolumes: [{name: home, persistentVolumeClaim: {claimName: firstlight-home}}]
  extraVolumeMounts: [{name: home, mountPath: /data}]
dagProcessor: *on-the-home
