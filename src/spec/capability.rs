//! Capabilities by name.
