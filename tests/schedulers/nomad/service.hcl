job "service" {
  group "bridged" {
    network {
      mode = "bridge"
    }

    restart {
      delay = "1s"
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
