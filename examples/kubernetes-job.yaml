# Scores a run in a bucket. It has not been run on a cluster.
apiVersion: batch/v1
kind: Job
metadata: {name: score-first}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: evaluator
          image: IMAGE_WITH_DAWNWATCH
          # Status 3 means that it finished, though a checkpoint has no row. Starting again would not help.
          command: [sh, -c, "dawnwatch eval s3://runs/first || test $? = 3"]
          envFrom: [{secretRef: {name: bucket-credentials}}]
          env: [{name: DAWNWATCH_CACHE, value: /cache}]
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {}}]
