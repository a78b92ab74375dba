//! Anonymous shared memory, which vanishes with the last process that maps it.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::fork::{Origin, PrivateFd};

/// A mapping that starts out zeroed. A page takes memory only once it is touched.
#[derive(Debug)]
pub(crate) struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
}

// SAFETY: this is only an address range; whoever dereferences it answers for the accesses.
unsafe impl Send for SharedMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes `len` bytes, and the descriptor through which other processes can map them.
    pub(crate) fn create(len: usize) -> io::Result<(Self, PrivateFd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = PrivateFd::open(|| Ok(fs::memfd_create("allhands", flags)?))?;
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&fd, len)?, fd))
    }

    pub(crate) fn map(fd: impl AsFd, len: usize) -> io::Result<Self> {
        if fs::fstat(&fd)?.st_size as u64 != len as u64 {
            return Err(io::Error::other("the shared memory has an unexpected size"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, 0)? };
        let mapped = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = Self { start: mapped, len, origin: Origin::here() };
        // SAFETY: the range is the mapping just made, and a forked child never touches it.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork)? };
        Ok(memory)
    }

    /// Maps these pages now. Where the kernel cannot, they are mapped when they are first touched.
    pub(crate) fn populate(&self, offset: usize, len: usize) {
        // SAFETY: the range is within the mapping, and this advice changes no byte of it.
        let _ =
            unsafe { mm::madvise(self.at(offset, len).cast(), len, Advice::LinuxPopulateWrite) };
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        if !self.origin.is_forked() {
            // SAFETY: this process made the mapping, and every borrow of it has ended.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
