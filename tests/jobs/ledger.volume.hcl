type      = "csi"
id        = "ledger[0]"
name      = "ledger-0"
plugin_id = "disks"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
