//! State that request handlers share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Only the front's one thread takes the lock; it is there because handlers must be `Send`.
#[derive(Default)]
pub struct Shared<T>(Mutex<T>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
