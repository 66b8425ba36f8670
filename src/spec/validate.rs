//! The checks that a spec passes before anything is recorded.

use super::{Spec, SpecError};

impl Spec {
    pub fn validate(&self) -> Result<(), SpecError> {
        if self.command.is_empty() && self.image.is_none() && self.bundle.is_none() && !self.pod {
            return Err(SpecError("command: there is nothing to run".into()));
        }
        Ok(())
    }
}
