//! Which CSI drivers' `ControllerUnpublishVolume` cuts a running node off from a volume.
//!
//! Each entry was checked in the driver's source; `docs/volumes.md` names the revisions. A driver whose
//! detach fences only in some versions, or only with some settings, is listed as no fence.

/// The name that `unmoor dir-plugin` reports.
pub const DIR_PLUGIN: &str = "dir.unmoor";
/// The name that `unmoor dir-plugin --strict` reports, since only its detach is a fence.
pub const STRICT_DIR_PLUGIN: &str = "strict.dir.unmoor";

const CEPH_RBD: &str = "rbd.csi.ceph.com";

/// These report a detach only once the node can no longer write.
const FENCING: [&str; 8] = [
    "cinder.csi.openstack.org",
    "csi.hetzner.cloud",
    "disk.csi.azure.com",
    "dobs.csi.digitalocean.com",
    "ebs.csi.aws.com",
    "linodebs.csi.linode.com",
    "pd.csi.storage.gke.io",
    STRICT_DIR_PLUGIN,
];

/// These have no detach, or one that leaves a running node its access.
const NOT_FENCING: [&str; 11] = [
    "cephfs.csi.ceph.com",
    "csi.juicefs.com",
    "efs.csi.aws.com",
    "file.csi.azure.com",
    "hostpath.csi.k8s.io",
    "manila.csi.openstack.org",
    "nfs.csi.k8s.io",
    "seaweedfs-csi-driver",
    "smb.csi.k8s.io",
    CEPH_RBD,
    DIR_PLUGIN,
];

/// The operator names each instance of democratic-csi, and its documentation starts the names like this.
const DEMOCRATIC_CSI_PREFIX: &str = "org.democratic-csi.";

/// Whether a plugin's confirmed detach proves that the node can no longer write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DetachFencing {
    Fences,
    DoesNotFence,
    /// Neither the table nor the settings say. It is trusted as a fence, with a warning.
    Unverified,
}

/// Looks a driver up by the name that it reports in `GetPluginInfo`.
pub(super) fn detach_fencing(driver: &str) -> DetachFencing {
    if FENCING.contains(&driver) {
        return DetachFencing::Fences;
    }
    if NOT_FENCING.contains(&driver) || driver.starts_with(DEMOCRATIC_CSI_PREFIX) {
        return DetachFencing::DoesNotFence;
    }
    DetachFencing::Unverified
}

/// Whether the driver is known to map a block device on the node, even in versions that have no attach.
pub fn maps_block_devices(driver: &str) -> bool {
    driver == CEPH_RBD
}
