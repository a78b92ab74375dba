//! A tensor's memory, on the host or on a device.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use allhands::{DType, Element};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Evaluates `$body` with `$T` as the type that `$dtype` names.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T, $body, F16: allhands::f16, Bf16: allhands::bf16, F32: f32, F64: f64,
            I8: i8, U8: u8, I32: i32, U32: u32, I64: i64, U64: u64, Bool: bool)
    };
    ($dtype:expr, $T:ident, $body:expr, $($variant:ident: $type:ty),*) => {
        match $dtype {
            $(allhands::DType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_type;

/// `count` elements at `address`, which stay there while `owner` lives.
///
/// This is the boundary of safety: whoever makes one promises that, and that nothing else touches
/// the memory during a call. torch asks the same of the users of any backend.
#[pyclass(frozen, from_py_object, module = "allhands._native")]
#[derive(Clone)]
pub(crate) struct Buffer {
    _owner: Arc<Py<PyAny>>,
    pub(crate) address: usize,
    pub(crate) count: usize,
    pub(crate) dtype: DType,
    device: Option<usize>,
}

#[pymethods]
impl Buffer {
    /// `dtype` is an index into `DTYPES`, and `device` is -1 for the host.
    #[new]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        count: usize,
        dtype: usize,
        device: isize,
    ) -> PyResult<Self> {
        let dtype = *DType::ALL.get(dtype).ok_or_else(|| PyValueError::new_err("no such type"))?;
        Ok(Self { _owner: Arc::new(owner), address, count, dtype, device: device.try_into().ok() })
    }
}

impl Buffer {
    /// Says what keeps a call on `dtype` and `device` from using this.
    pub(crate) fn check(&self, dtype: DType, device: Option<usize>) -> Result<(), String> {
        let place = |device: Option<_>| device.map_or("cpu".to_owned(), |n| format!("cuda:{n}"));
        if self.dtype != dtype {
            Err(format!("the tensors of one call have types {dtype} and {}", self.dtype))
        } else if self.device != device {
            Err(format!("a call on {} was given a tensor on {}", place(device), place(self.device)))
        } else if self.count > 0 && self.address == 0 {
            Err("the tensor has no memory: it is a wrapper, or its storage was freed".to_owned())
        } else if self.count > 0 && !self.address.is_multiple_of(dtype.size()) {
            Err(format!("the tensor's memory is not aligned for {dtype}"))
        } else {
            Ok(())
        }
    }

    /// Cuts it into consecutive parts, if their lengths add up to its own.
    pub(crate) fn split(&self, lengths: &[usize]) -> Option<Vec<Self>> {
        let mut start = 0;
        let mut part = |&count| {
            let address = self.address + start * self.dtype.size();
            start += count;
            Self { address, count, ..self.clone() }
        };
        (lengths.iter().sum::<usize>() == self.count)
            .then(|| lengths.iter().map(&mut part).collect())
    }

    /// The elements, to read while `output` is written. They are copied if the two overlap.
    ///
    /// # Safety
    /// [`check`](Self::check) passed for `T` on the host.
    pub(crate) unsafe fn read_beside<T: Element>(&self, output: &Self) -> Cow<'_, [T]> {
        let (ours, theirs) = (self.bytes(), output.bytes());
        // SAFETY: by the caller and the maker of the buffer. The borrow of overlapping memory ends
        // with the copy.
        let elements = unsafe { slice::from_raw_parts(self.elements(), self.count) };
        if ours.start < theirs.end && theirs.start < ours.end {
            Cow::Owned(elements.to_vec())
        } else {
            Cow::Borrowed(elements)
        }
    }

    /// # Safety
    /// [`check`](Self::check) passed for `T` on the host, and this is the only live borrow.
    #[expect(clippy::mut_from_ref, reason = "the memory is not part of `self`")]
    pub(crate) unsafe fn write<T: Element>(&self) -> &mut [T] {
        // SAFETY: by the caller and the maker of the buffer.
        unsafe { slice::from_raw_parts_mut(self.elements(), self.count) }
    }

    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn elements<T: Element>(&self) -> *mut T {
        if self.count == 0 {
            return NonNull::dangling().as_ptr();
        }
        let start = ptr::with_exposed_provenance_mut::<u8>(self.address);
        if T::DTYPE == DType::Bool {
            // SAFETY: by the caller. A tensor from `torch.empty` may hold bytes that are no bool.
            let bytes = unsafe { slice::from_raw_parts_mut(start, self.count) };
            bytes.iter_mut().filter(|byte| **byte > 1).for_each(|byte| *byte = 1);
        }
        start.cast()
    }

    fn bytes(&self) -> Range<usize> {
        self.address..self.address + self.count * self.dtype.size()
    }
}

/// A host buffer that a send or a receive in the background owns.
pub(crate) struct Owned<T>(Buffer, PhantomData<T>);

impl<T: Element> Owned<T> {
    pub(crate) fn new(buffer: Buffer) -> Result<Self, String> {
        buffer.check(T::DTYPE, None).map(|()| Self(buffer, PhantomData))
    }
}

impl<T: Element> AsRef<[T]> for Owned<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: `new` checked it.
        unsafe { slice::from_raw_parts(self.0.elements(), self.0.count) }
    }
}

impl<T: Element> AsMut<[T]> for Owned<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: `new` checked it, and `self` is borrowed for as long as the slice.
        unsafe { self.0.write() }
    }
}
