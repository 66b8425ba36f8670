job "batch" {
  type = "batch"

  group "once" {
    task "main" {
      driver = "docker"

      config {
        image   = "box:1"
        command = "expr"
        args    = ["6", "*", "7"]
      }
    }
  }
}
