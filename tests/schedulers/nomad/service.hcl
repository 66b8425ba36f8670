job "service" {
  group "bridged" {
    network {
      mode = "bridge"
    }

    task "main" {
      driver       = "docker"
      kill_timeout = "1s"

      config {
        image   = "box:1"
        command = "sh"
        args    = ["-c", "nslookup -type=a db.test; sleep 600"]
      }
    }
  }
}
