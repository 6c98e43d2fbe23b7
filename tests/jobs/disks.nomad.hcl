# The directory plugin on every node. Give it the path of the unmoor binary and a directory for the volumes.
variable "unmoor" {
  default = "unmoor"
}

variable "root" {
  type = string
}

job "disks" {
  type = "system"

  group "plugin" {
    task "plugin" {
      driver = "raw_exec"

      config {
        command = var.unmoor
        args    = ["dir-plugin", "--strict", "--root", var.root, "--node-id", "${node.unique.name}"]
      }

      csi_plugin {
        id   = "disks"
        type = "monolith"
      }

      resources {
        cpu    = 50
        memory = 50
      }
    }
  }
}
