apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: demur
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: demur}
  minReplicas: 2
  maxReplicas: 8 # Each worker keeps up to five idle connections: 8 × 2 × 5 fits PostgreSQL's default of 100.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: demur
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: demur}
