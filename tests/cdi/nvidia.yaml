# In the shape that `nvidia-ctk cdi generate` writes. /dev/zero and /dev/full stand in for two GPUs.
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
  - name: "0"
    containerEdits:
      deviceNodes:
        - path: /dev/nvidia0
          hostPath: /dev/zero
  - name: "1"
    containerEdits:
      deviceNodes:
        - path: /dev/nvidia1
          hostPath: /dev/full
        - path: /dev/dri/renderD128
          type: c
          major: 1
          minor: 9
          fileMode: 432
          gid: 44
      additionalGids:
        - 44
containerEdits:
  env:
    - NVIDIA_VISIBLE_DEVICES=void
  deviceNodes:
    - path: /dev/nvidiactl
      hostPath: /dev/null
  hooks:
    - hookName: createContainer
      path: /run/toolkit/hook
      args:
        - nvidia-cdi-hook
        - libcuda.so.550.54
        - /usr/lib/libcuda.so.1
  mounts:
    - hostPath: /run/toolkit/libcuda.so.550.54
      containerPath: /usr/lib/libcuda.so.550.54
      options:
        - ro
        - nosuid
        - nodev
        - rbind
        - rprivate
