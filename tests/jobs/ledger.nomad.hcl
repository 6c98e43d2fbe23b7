# Databases that each write to a volume of their own. The lock is held for as long as the process lives,
# so a second writer would find it taken and say so.
variable "count" {
  default = 1
}

job "ledger" {
  group "main" {
    count = var.count

    volume "data" {
      type            = "csi"
      source          = "ledger"
      per_alloc       = true
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }

    update {
      min_healthy_time = "0s"
    }

    migrate {
      min_healthy_time = "0s"
    }

    task "db" {
      driver = "raw_exec"

      config {
        command = "sh"
        args    = ["-c", "exec 9>> data/lock; flock -n 9 || echo second writer >> data/journal; echo ${node.unique.name} >> data/journal; exec sleep 600"]
      }

      volume_mount {
        volume      = "data"
        destination = "data"
      }

      resources {
        cpu    = 50
        memory = 50
      }
    }
  }
}
