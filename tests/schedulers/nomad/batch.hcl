job "batch" {
  type = "batch"

  group "once" {
    task "main" {
      driver = "docker"

      config {
        image   = "box:1"
        command = "sh"
        args    = ["-c", "expr 6 \\* 7; until [ -e /local/seen ]; do sleep 0.1; done"]
      }
    }
  }
}
