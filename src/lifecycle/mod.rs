//! The state machine of one container.
