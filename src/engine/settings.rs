//! What an operator can set about engines, by flag or in the server's file.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{files, image, network};

/// What is unset is left out of the serialized form, so that flags can be laid over a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[group(id = "engine_settings")]
#[command(next_help_heading = "Engine")]
pub struct Settings {
    /// The cgroup to put containers under, as a path from the root of the hierarchy [default:
    /// sortie's own]
    #[arg(long, value_name = "PATH", env = "SORTIE_CGROUP_PARENT")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup_parent: Option<PathBuf>,

    /// Give every container new cgroups and a new network namespace
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_recycle: bool,

    #[command(flatten)]
    pub network: network::Settings,

    #[command(flatten, next_help_heading = "Images")]
    pub image: image::Settings,

    #[command(flatten, next_help_heading = "Fetching and collecting")]
    pub files: files::Settings,
}
