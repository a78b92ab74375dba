//! Values that a forked child must not drop.

use std::ops::{Deref, DerefMut};

use super::Origin;

/// A value whose destructor runs only in the process that made it. In a forked child it would call
/// a driver that no longer works, or take a lock that no thread is left to release.
#[derive(Clone)]
pub(crate) struct Local<T> {
    value: Option<T>,
    origin: Origin,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), origin: Origin::here() }
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.origin.is_forked()
    }
}

impl<T> Deref for Local<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only drop takes the value")
    }
}

impl<T> DerefMut for Local<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only drop takes the value")
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.is_forked() {
            std::mem::forget(self.value.take());
        }
    }
}
