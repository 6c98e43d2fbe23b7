# Asks for something that unmoor refuses.
job "nightly" {
  type = "batch"

  periodic {
    crons = ["0 3 * * *"]
  }

  group "run" {
    task "run" {
      driver = "raw_exec"

      config {
        command = "true"
      }
    }
  }
}
