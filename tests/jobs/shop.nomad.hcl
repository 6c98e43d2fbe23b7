# Six allocations, of which a drain or an update may take one at a time.
job "shop" {
  group "app" {
    count = 6

    migrate {
      max_parallel     = 1
      min_healthy_time = "300ms"
    }

    update {
      min_healthy_time = "300ms"
    }

    task "app" {
      driver = "raw_exec"

      config {
        command = "sleep"
        args    = ["600"]
      }

      resources {
        memory = 50
      }
    }
  }
}
