//! A container's output, from its FIFOs into its logs.
