//! A container's files: its root, its sandbox, and the blueprint that a spec becomes.
