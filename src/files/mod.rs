//! Bulk file work away from the engine: fetching into a sandbox, collecting from it, its size.
