# One allocation that may run in two of the racks.
job "pinned" {
  datacenters = ["d*"]

  constraint {
    attribute = "${meta.rack}"
    regexp    = "^r[12]$"
  }

  update {
    min_healthy_time = "100ms"
  }

  group "one" {
    task "one" {
      driver = "raw_exec"

      constraint {
        attribute = "${attr.kernel.name}"
        value     = "linux"
      }

      config {
        command = "sleep"
        args    = ["600"]
      }
    }
  }
}
