apiVersion: apps/v1
kind: Deployment
metadata:
  name: firstlight
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: firstlight}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: firstlight}
    spec:
      nodeSelector: {firstlight/home: "true"}
      automountServiceAccountToken: false
      # The Service would otherwise add FIRSTLIGHT_* variables of its own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 50000
        fsGroup: 50000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: firstlight-serving
          command: [firstlight, serve]
          ports: [{name: http, containerPort: 8000}]
          envFrom: [{configMapRef: {name: firstlight}}]
          env:
            - {name: FIRSTLIGHT_SERVING__HOST, value: 0.0.0.0}
            - {name: FIRSTLIGHT_SERVING__PORT, value: "8000"}
            - name: FIRSTLIGHT_API_KEY
              valueFrom: {secretKeyRef: {name: firstlight-server, key: api-key}}
          # A server reads the log before it listens.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 5, failureThreshold: 180}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          lifecycle:
            # Keeps answering until the Service has stopped sending requests.
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: firstlight-home}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: firstlight
  labels: {app.kubernetes.io/name: firstlight}
spec:
  selector: {app.kubernetes.io/name: firstlight}
  ports: [{name: http, port: 8000, targetPort: http}]
---
# A replica uses one core, and all share the home's node: keep maxReplicas under its cores, less what training asks.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: firstlight
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: firstlight}
  minReplicas: 2
  maxReplicas: 6
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: firstlight
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: firstlight}
