apiVersion: v1
kind: Pod
metadata: {name: hog}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/box:1
      command: [sh, -c, "sleep 5; exec dd if=/dev/zero of=/dev/null bs=100M count=1"]
      resources: {limits: {memory: 32Mi}}
