# Set the image, the model's folder and the calibration data here. Then: kubectl apply -k serving/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - volume.yaml
  - server.yaml
  - scaling.yaml
  - calibration.yaml
images:
  - name: demur
    newName: my-registry/demur
    newTag: "1"
configMapGenerator:
  - name: demur
    literals:
      - DEMUR_MODEL=/models/1
      - CALIBRATION_DATA=s3://bucket/calibration
