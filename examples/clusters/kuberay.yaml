# kubectl apply -f kuberay.yaml, with the KubeRay operator 1.6 or later. It needs:
#   an image with swift-lockstep and ray[default];
#   a ReadWriteMany volume claim `swift-shared` that holds train.jsonl.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: swift-sft
spec:
  submissionMode: SidecarMode
  shutdownAfterJobFinishes: true
  backoffLimit: 2  # A lost head ends the job. Its next attempt resumes from `latest`.
  entrypoint: >-
    swift sft --use_ray --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset /shared/train.jsonl
    --device_groups '{"nproc_per_node": 8, "train": {"device": "GPU", "ranks": 16, "workers": ["default"]}}'
    --output_dir /shared/output --add_version false --resume_from_checkpoint latest --save_minutes 20 --save_total_limit 2
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: swift-shared}}
          containers:
            - name: head
              image: &image YOUR_IMAGE
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        rayStartParams: {}
        template:
          spec:
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}
