//! The parts of `HostConfig` that are about privileges and devices.

use super::{Defaults, Draft};
use crate::{
    api::docker::{Error, Result, http::Fields},
    spec::{CdiName, Device, Gpus, Spec, capability},
};

/// The drivers of `DeviceRequests` that stand for a vendor of GPUs.
const VENDORS: [(&str, &str); 3] = [
    ("", CdiName::ANY_VENDOR),
    ("nvidia", "nvidia.com"),
    ("amd", "amd.com"),
];

pub fn read(draft: &mut Draft, host: &mut Fields, defaults: Defaults) -> Result<()> {
    let spec = &mut draft.definition.spec;
    spec.privileged = host.take("Privileged")?;
    spec.cap_add = host.take("CapAdd")?;
    spec.cap_drop = host.take("CapDrop")?;
    if defaults == Defaults::Dockers {
        spec.new_privileges = true;
        spec.writable_names = true;
        let named = spec
            .cap_drop
            .iter()
            .flat_map(|name| capability::parse(name));
        let dropped = named.fold(0, |all, one| all | one);
        spec.cap_add
            .extend(capability::names(capability::DOCKERS_OWN & !dropped));
    }
    spec.masked_paths = host.take("MaskedPaths")?;
    spec.read_only_paths = host.take("ReadonlyPaths")?;
    spec.device_rules = host.take("DeviceCgroupRules")?;
    for device in host.list("Devices")? {
        spec.devices.push(node(device)?);
    }
    for request in host.list("DeviceRequests")? {
        spec.devices.extend(requested(request)?);
    }
    for option in host.take::<Vec<String>>("SecurityOpt")? {
        match option.split_once(['=', ':']).unwrap_or((&option, "true")) {
            ("seccomp", Spec::UNCONFINED) => spec.seccomp = Some(Spec::UNCONFINED.into()),
            ("seccomp", profile) if profile.trim_start().starts_with('{') => {
                draft.profile = Some(profile.into())
            }
            ("no-new-privileges", "true" | "1") => spec.new_privileges = false,
            ("no-new-privileges", "false" | "0") => spec.new_privileges = true,
            ("seccomp", "builtin") | ("apparmor", "unconfined" | "docker-default") => {}
            ("apparmor", profile) => spec.apparmor = Some(profile.into()),
            // Docker applies labels only if it is started with SELinux on.
            ("label" | "disable", _) => {}
            _ => {
                return Err(Error::invalid(format_args!(
                    "invalid --security-opt: {option:.200?}"
                )));
            }
        }
    }
    Ok(())
}

fn node(mut fields: Fields) -> Result<Device> {
    let device = Device::at(fields.take::<String>("PathOnHost")?);
    // A client that does not know CDI takes such a name for a path.
    if device.cdi_name().is_some() {
        return Ok(device);
    }
    Ok(Device {
        target: fields.given("PathInContainer")?,
        permissions: fields.given("CgroupPermissions")?,
        ..device
    })
}

fn requested(mut request: Fields) -> Result<Vec<Device>> {
    let driver: String = request.take("Driver")?;
    let count: i32 = request.take("Count")?;
    let ids: Vec<String> = request.take("DeviceIDs")?;
    let capabilities: Vec<Vec<String>> = request.take("Capabilities")?;
    if driver == "cdi" {
        return Ok(ids.into_iter().map(Device::at).collect());
    }
    let wants_gpu = capabilities.iter().flatten().any(|name| name == "gpu");
    let vendor = VENDORS.into_iter().find(|(known, _)| *known == driver);
    let Some((_, vendor)) = vendor.filter(|_| wants_gpu || !driver.is_empty()) else {
        return Err(Error::internal(format_args!(
            "could not select device driver {driver:?} with capabilities: {capabilities:?}"
        )));
    };
    let gpus = match (count, ids.is_empty()) {
        (0, _) => Gpus::Named(ids),
        (_, false) => {
            return Err(Error::invalid(
                "cannot set both Count and DeviceIDs on device request",
            ));
        }
        (..0, true) => Gpus::All,
        (count, true) => Gpus::Count(count.try_into().unwrap_or(u16::MAX)),
    };
    Ok(gpus.devices(vendor).collect())
}
