apiVersion: v1
kind: Pod
metadata: {name: service}
spec:
  terminationGracePeriodSeconds: 120
  volumes:
    - {name: work, emptyDir: {}}
    - {name: out, hostPath: {path: /run/out}}
  initContainers:
    - name: first
      image: localhost/box:1
      command: [sh, -c, "echo prepared >/work/file"]
      volumeMounts: [{name: work, mountPath: /work}]
  containers:
    - name: main
      image: localhost/box:1
      command:
        - sh
        - -c
        - |
          trap 'sleep 1; echo graceful >/out/end; exit' TERM
          cd /sys/fs/cgroup
          cat /work/file memory.max cpu.max >/out/seen
          touch /ready
          sleep 3600 & wait
      resources: {limits: {memory: 64Mi, cpu: 500m}}
      securityContext: {seccompProfile: {type: RuntimeDefault}}
      readinessProbe: {exec: {command: [test, -e, /ready]}, periodSeconds: 5, timeoutSeconds: 60}
      volumeMounts: [{name: work, mountPath: /work}, {name: out, mountPath: /out}]
