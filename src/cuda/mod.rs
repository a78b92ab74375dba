//! CUDA devices and NCCL. Nothing is linked: both libraries are loaded when first needed.
//!
//! [`Group::attach_cuda`](crate::Group::attach_cuda) is the way in. This module has what surrounds
//! it: opening a device, describing memory that cudarc does not own, and seeing what is installed.

mod buckets;
mod buffer;
mod communicator;
mod device;
mod driver;
mod kernels;
mod library;
mod nccl;
mod reduction;
mod survey;

pub use buffer::RawBuffer;
pub use cudarc;
pub use device::{IntoStream, open};
pub use nccl::search_for_nccl_in;
pub use survey::{DriverInfo, GpuInfo, NcclInfo, Survey, device_count, survey};

pub(crate) use buckets::{DeviceBuckets, Packing};
pub(crate) use buffer::{Lease, Span};
pub(crate) use communicator::{Communicator, Operation, UniqueId};
pub(crate) use device::{Bound, Device, Event, Stream};
pub(crate) use nccl::{Nccl, Version};
pub(crate) use reduction::{Queue, Reduction, Scratch, Target};
