//! Lets byte-moving code write into slices whose type has invalid bit patterns, such as `bool`.

use std::any::TypeId;

use crate::element::Plain;

/// The bytes of a slice of any [`Plain`] type. If they are left invalid, as by a transfer cut off
/// in the middle of a value, drop fills the slice with a valid value.
///
/// The crate never hands one out, so it is never forgotten.
pub(crate) struct BytesMut<'a> {
    bytes: &'a mut [u8],
    repair: Option<Repair>,
}

struct Repair {
    is_valid: fn(&[u8]) -> bool,
    valid_value: Box<[u8]>,
}

impl<'a> BytesMut<'a> {
    #[inline]
    pub(crate) fn new<T: Plain>(values: &'a mut [T]) -> Self {
        let len = size_of_val(values);
        let has_invalid_patterns = TypeId::of::<T>() != TypeId::of::<T::Bits>();
        let repair = (has_invalid_patterns && len > 0).then(|| Repair {
            is_valid: |bytes| bytemuck::checked::try_cast_slice::<u8, T>(bytes).is_ok(),
            valid_value: bytemuck::bytes_of(&values[0]).into(),
        });
        // SAFETY: `T` has no padding, so every byte is initialised. The values stay borrowed until
        // drop, which makes them valid again.
        let bytes = unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), len) };
        Self { bytes, repair }
    }

    #[inline]
    pub(crate) fn get(&mut self) -> &mut [u8] {
        self.bytes
    }
}

impl Drop for BytesMut<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(Repair { is_valid, valid_value }) = &self.repair
            && !is_valid(self.bytes)
        {
            for value in self.bytes.chunks_exact_mut(valid_value.len()) {
                value.copy_from_slice(valid_value);
            }
        }
    }
}

/// A slice of any [`Plain`] type. Forgetting it is harmless, so users may hold one.
pub(crate) struct AnySliceMut<'a> {
    start: *mut (),
    len: usize,
    open: unsafe fn(*mut (), usize) -> BytesMut<'static>,
    borrow: std::marker::PhantomData<&'a mut [u8]>,
}

// SAFETY: this stands for a `&mut [T]`, and every `Plain` type is `Send`.
unsafe impl Send for AnySliceMut<'_> {}

impl<'a> AnySliceMut<'a> {
    pub(crate) fn new<T: Plain>(values: &'a mut [T]) -> Self {
        /// # Safety
        /// The parts are those of a `&mut [T]` that is unused for as long as the result lives.
        unsafe fn open<T: Plain>(start: *mut (), len: usize) -> BytesMut<'static> {
            // SAFETY: the caller's promise.
            BytesMut::new(unsafe { std::slice::from_raw_parts_mut(start.cast::<T>(), len) })
        }
        let borrow = std::marker::PhantomData;
        Self { start: values.as_mut_ptr().cast(), len: values.len(), open: open::<T>, borrow }
    }

    pub(crate) fn bytes(&mut self) -> BytesMut<'_> {
        // SAFETY: `new` took the parts from a slice of `open`'s type, and the result borrows `self`.
        unsafe { (self.open)(self.start, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_bytes_never_become_values() {
        let mut flags = [true, false, false];
        BytesMut::new(&mut flags).get().copy_from_slice(&[0, 1, 0]);
        assert_eq!(flags, [false, true, false]);
        AnySliceMut::new(&mut flags).bytes().get()[2] = 7;
        assert_eq!(flags, [false; 3]);
    }
}
