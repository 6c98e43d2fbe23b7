# Batch work on three nodes, which ends when a file appears.
variable "release" {
  type = string
}

job "export" {
  type = "batch"

  constraint {
    distinct_hosts = true
  }

  group "part" {
    count = 3

    task "wait" {
      driver = "raw_exec"

      config {
        command = "sh"
        args    = ["-c", "until [ -e \"$0\" ]; do sleep 0.1; done", var.release]
      }
    }
  }
}
