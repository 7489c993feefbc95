# The installer's image, which `scripts/package` builds. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes that get berth, and to which its pods go.
nodeSelector:
  berth/runtime: "true"
tolerations: []

# What a pod's VM takes beyond its container's limits.
overhead:
  memory: 160Mi
  cpu: 100m

# berth's own settings on each node. `cpus` and `memory` are for a container that has no limit.
settings:
  engine: kvm
  cpus: 1
  memory: 512M
  disk: 16G

containerd:
  config: /etc/containerd/config.toml
  # Runs on the node whenever that file has changed.
  restart: systemctl restart containerd
