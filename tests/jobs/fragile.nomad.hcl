# With `-var command=false` it never gets healthy, and is rolled back.
variable "command" {
  default = "sleep"
}

job "fragile" {
  update {
    min_healthy_time  = "200ms"
    healthy_deadline  = "2s"
    progress_deadline = "3s"
    auto_revert       = true
  }

  group "main" {
    count = 2

    task "main" {
      driver = "raw_exec"

      config {
        command = var.command
        args    = ["600"]
      }
    }
  }
}
