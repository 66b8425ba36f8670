disable_update_check = true

consul {
  server_auto_join = false
  client_auto_join = false
  auto_advertise   = false
}

client {
  cni_path = "/usr/lib/cni"
  # Otherwise it asks the metadata addresses of the clouds.
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = "docker"
  }
}

plugin "docker" {
  config {
    infra_image = "pause:1"
    gc {
      image = false
    }
  }
}
