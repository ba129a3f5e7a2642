# Model folders. The calibration job writes a policy here, and every replica follows it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: demur-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
