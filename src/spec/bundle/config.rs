//! `config.json` as it is written. A property that the specification does not name is ignored, as
//! it demands.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Deserializer, Serialize, de::IgnoredAny};

use super::{Profile, process::ProcessConfig, resources::ResourcesConfig};

/// Declares JSON objects whose fields may each be absent or null, as Go writes an empty list.
macro_rules! sections {
    ($($(#[$about:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase", expecting = "an object")]
        $(#[$about])*
        pub struct $name {$(
            $(#[$note])*
            #[serde(deserialize_with = "super::config::null_as_default")]
            pub $field: $kind,
        )*}
    )*};
}
pub(super) use sections;

pub fn null_as_default<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(input).map(Option::unwrap_or_default)
}

sections! {
    Config {
        oci_version: String,
        root: RootConfig,
        process: Option<ProcessConfig>,
        hostname: String,
        domainname: String,
        mounts: Vec<MountConfig>,
        hooks: Hooks,
        annotations: BTreeMap<String, String>,
        linux: Linux,
        vm: Option<IgnoredAny>,
    }

    RootConfig {
        path: PathBuf,
        readonly: bool,
    }

    MountConfig {
        destination: PathBuf,
        r#type: String,
        source: String,
        options: Vec<String>,
        uid_mappings: Vec<IdMapping>,
        gid_mappings: Vec<IdMapping>,
    }

    IdMapping {
        #[serde(rename = "containerID")]
        container: u32,
        #[serde(rename = "hostID")]
        host: u32,
        size: u32,
    }

    #[derive(Serialize)]
    Hooks {
        prestart: Vec<Hook>,
        create_runtime: Vec<Hook>,
        create_container: Vec<Hook>,
        start_container: Vec<Hook>,
        poststart: Vec<Hook>,
        poststop: Vec<Hook>,
    }

    #[derive(Serialize)]
    Hook {
        path: PathBuf,
        args: Vec<String>,
        env: Vec<String>,
        /// Seconds.
        timeout: Option<u32>,
    }

    Linux {
        namespaces: Vec<NamespaceConfig>,
        uid_mappings: Vec<IdMapping>,
        gid_mappings: Vec<IdMapping>,
        time_offsets: BTreeMap<String, TimeOffset>,
        devices: Vec<Device>,
        net_devices: BTreeMap<String, NetDevice>,
        cgroups_path: String,
        resources: ResourcesConfig,
        sysctl: BTreeMap<String, String>,
        seccomp: Option<Profile>,
        rootfs_propagation: String,
        masked_paths: Vec<PathBuf>,
        readonly_paths: Vec<PathBuf>,
        mount_label: String,
        personality: Option<Personality>,
        memory_policy: Option<MemoryPolicyConfig>,
        intel_rdt: Option<IgnoredAny>,
    }

    NamespaceConfig {
        r#type: String,
        path: PathBuf,
    }

    TimeOffset {
        secs: i64,
        nanosecs: u32,
    }

    Device {
        r#type: String,
        path: PathBuf,
        major: u32,
        minor: u32,
        file_mode: Option<u32>,
        uid: u32,
        gid: u32,
    }

    NetDevice {
        name: String,
    }

    Personality {
        domain: String,
        flags: Vec<String>,
    }

    MemoryPolicyConfig {
        mode: String,
        nodes: String,
        flags: Vec<String>,
    }
}

impl Hooks {
    /// Each list under its name in `config.json`.
    pub fn by_name(&self) -> [(&'static str, &[Hook]); 6] {
        [
            ("prestart", &self.prestart),
            ("createRuntime", &self.create_runtime),
            ("createContainer", &self.create_container),
            ("startContainer", &self.start_container),
            ("poststart", &self.poststart),
            ("poststop", &self.poststop),
        ]
    }

    /// The list of that name.
    pub fn named(&mut self, name: &str) -> Option<&mut Vec<Hook>> {
        Some(match name {
            "prestart" => &mut self.prestart,
            "createRuntime" => &mut self.create_runtime,
            "createContainer" => &mut self.create_container,
            "startContainer" => &mut self.start_container,
            "poststart" => &mut self.poststart,
            "poststop" => &mut self.poststop,
            _ => return None,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.by_name().iter().all(|(_, hooks)| hooks.is_empty())
    }
}
