# One allocation on every node.
job "shipper" {
  type = "system"

  group "logs" {
    task "ship" {
      driver = "raw_exec"

      config {
        command = "sleep"
        args    = ["600"]
      }
    }
  }
}
