//! What to run and what came of it: types, units, validation and OCI bundles. No kernel objects.

pub mod blueprint;
pub mod bundle;
pub mod capability;
mod content;
mod diagnose;
mod digest;
mod endpoint;
mod id;
mod limits;
mod network;
mod parse;
mod paths;
mod redact;
mod request;
pub mod resources;
mod run;
mod sharing;
mod signal;
pub mod spelling;
mod status;
#[cfg(test)]
mod tests;
pub mod text;
mod text_form;
mod time;
mod ulimit;
mod units;
mod validate;
mod value_error;

pub use content::{Base64, Collect, CollectInto, Content, File, Form, SANDBOX, in_sandbox};
pub use digest::Digest;
pub use endpoint::{Dns, Endpoint, HostEntry, Mac};
pub use id::Id;
pub use limits::Limits;
pub use network::{Network, PortRange, Protocol, Publish};
pub use parse::{SpecError, from_json};
pub use request::*;
pub use run::{Pipe, Run};
pub use sharing::{DeviceAccess, HostNamespace, Propagation};
pub use signal::Signal;
pub use status::*;
pub use time::Timestamp;
pub use ulimit::{Ulimit, Ulimits};
pub use units::{Cpus, Pids, Size, Span};
pub use value_error::ValueError;
