apiVersion: apps/v1
kind: Deployment
metadata:
  name: demur
spec:
  selector:
    matchLabels: {app: demur}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: demur}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90 # An upload may take 60 s.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1034 # BentoML's user
        fsGroup: 1034
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: demur}
      containers:
        - name: demur
          image: demur
          ports:
            - {name: http, containerPort: 3000}
          envFrom:
            - configMapRef: {name: demur}
            - secretRef: {name: demur-server} # DEMUR_REVIEW, DEMUR_REVIEW_TOKEN and DEMUR_API_KEY
          resources: # The CPU limit sets the number of workers.
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # Keep answering until the Service has stopped sending requests.
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: demur-models}
---
apiVersion: v1
kind: Service
metadata:
  name: demur
spec:
  selector: {app: demur}
  ports:
    - {name: http, port: 80, targetPort: http}
