//! Network namespaces, CNI networks and the ports isolator.

mod settings;

pub use settings::Settings;
