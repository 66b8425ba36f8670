//! Reads an OCI bundle into a blueprint.
