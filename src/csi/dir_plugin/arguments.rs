//! Checks of a request's fields. CSI answers a missing or malformed one with `INVALID_ARGUMENT`.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tonic::Status;
use unmoor_state::model::Access;

use crate::csi::messages::{Capability, CapacityRange};

/// The longest name of a file, which is what names a volume or a node here.
const MAX_NAME_BYTES: usize = 255;

/// One way of using a volume that this plugin supports.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    pub access: Access,
    pub is_block: bool,
}

pub fn required<'v>(field: &str, value: &'v str) -> Result<&'v str, Status> {
    if value.is_empty() {
        return Err(Status::invalid_argument(format!("{field} is missing")));
    }
    Ok(value)
}

pub fn absolute_path<'v>(field: &str, value: &'v str) -> Result<&'v Path, Status> {
    let path = Path::new(required(field, value)?);
    if !path.is_absolute() || value.contains('\0') {
        return Err(Status::invalid_argument(format!("{field} is not an absolute path")));
    }
    Ok(path)
}

pub fn is_file_name(name: &str) -> bool {
    crate::config::files::is_plain_name(name) && name.len() <= MAX_NAME_BYTES
}

pub fn file_name<'v>(field: &str, value: &'v str) -> Result<&'v str, Status> {
    if !is_file_name(required(field, value)?) {
        return Err(Status::invalid_argument(format!(
            "{field} must be a file's name: at most {MAX_NAME_BYTES} bytes, with no slash"
        )));
    }
    Ok(value)
}

/// Returns `None` for a capability that is well formed, but has an access mode that this plugin lacks.
pub fn mode_if_supported(capability: &Capability) -> Result<Option<Mode>, Status> {
    if capability.block.is_some() == capability.mount.is_some() {
        return Err(Status::invalid_argument("a volume capability needs either block or mount"));
    }
    let number = capability.access.as_ref().map_or(0, |access| access.number);
    if number <= 0 {
        return Err(Status::invalid_argument("a volume capability needs an access mode"));
    }
    let known = Access::SPELLINGS.get(number as usize - 1);
    Ok(known.map(|(_, access)| Mode { access: *access, is_block: capability.block.is_some() }))
}

pub fn mode(capability: Option<&Capability>) -> Result<Mode, Status> {
    let capability = capability.ok_or_else(|| Status::invalid_argument("volume_capability is missing"))?;
    mode_if_supported(capability)?.ok_or_else(|| Status::invalid_argument("the access mode is not supported"))
}

pub fn some_capabilities(capabilities: &[Capability]) -> Result<&[Capability], Status> {
    if capabilities.is_empty() {
        return Err(Status::invalid_argument("volume_capabilities is missing"));
    }
    Ok(capabilities)
}

pub fn capacity(range: Option<CapacityRange>) -> Result<CapacityRange, Status> {
    let range = range.unwrap_or_default();
    if range.min < 0 || range.max < 0 {
        return Err(Status::invalid_argument("capacity_range is negative"));
    }
    if range.max > 0 && range.min > range.max {
        return Err(Status::out_of_range("required_bytes is above limit_bytes"));
    }
    Ok(range)
}
