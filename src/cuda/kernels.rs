//! Loading and launching the kernels of `kernels/`. The structs mirror their arguments.

use std::ffi::{CString, c_void};
use std::ptr;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{CUdeviceptr, CUfunction, CUmodule};

use super::device::{Bound, Stream};
use super::driver::{Driver, cu};
use crate::element::DType;
use crate::error::CudaError;

const PTX: &str = concat!(include_str!("../../kernels/kernels.ptx"), "\0");
const FLOATS: [DType; 3] = [DType::F16, DType::Bf16, DType::F32];

pub(super) const THREADS: usize = 256;
/// The most elements in a [`Tile`].
pub(super) const TILE: usize = 4096;
/// Tiles take whole packets of this many elements on the wire.
pub(super) const LANES: usize = 8;
/// The flag in a tensor's address that makes it count as zeros.
pub(super) const ABSENT: u64 = 1;
pub(super) const MOST_WORDS: usize = 500;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tile {
    pub(super) start: u64,
    pub(super) wire_start: u64,
    pub(super) count: u32,
    pub(super) tensor: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Bucket {
    pub(super) tiles: CUdeviceptr,
    pub(super) addresses: CUdeviceptr,
    pub(super) ranges: CUdeviceptr,
    pub(super) wire: CUdeviceptr,
    pub(super) wire_start: u64,
    pub(super) squares: CUdeviceptr,
    pub(super) factor: f32,
}

#[repr(C)]
pub(super) struct Total {
    pub(super) values: CUdeviceptr,
    pub(super) count: u64,
    pub(super) total: CUdeviceptr,
}

#[repr(C)]
pub(super) struct Words {
    pub(super) to: CUdeviceptr,
    pub(super) count: u64,
    pub(super) words: [u64; MOST_WORDS],
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Form {
    Least,
    Greatest,
    SignedMean,
    UnsignedMean,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Restated {
    pub(super) data: CUdeviceptr,
    pub(super) wide: CUdeviceptr,
    pub(super) stride: u64,
    pub(super) infinity: u64,
    pub(super) count: u32,
    pub(super) pieces: u32,
    pub(super) bytes: u32,
    pub(super) wide_bytes: u32,
    pub(super) form: Form,
    pub(super) ranks: u32,
}

/// A kernel whose one argument is an `A`.
pub(super) struct Kernel<A>(usize, std::marker::PhantomData<fn(A)>);

/// The kernels for one type of gradient, with those that depend on the wire in [`FLOATS`]' order.
struct GradientKernels {
    measure: Kernel<Bucket>,
    pack: Vec<Kernel<Bucket>>,
    unpack: Vec<Kernel<Bucket>>,
}

pub(super) struct Kernels {
    module: usize,
    gradients: Vec<GradientKernels>,
    pub(super) total: Kernel<Total>,
    pub(super) store: Kernel<Words>,
    pub(super) restate: Kernel<Restated>,
    pub(super) conclude: Kernel<Restated>,
}

impl Kernels {
    /// Loads them into the current context. Asking for each now defeats the driver's lazy loading,
    /// which could otherwise wait for the device in the middle of a step.
    pub(super) fn load(driver: &Driver) -> Result<Self, CudaError> {
        let mut module = ptr::null_mut();
        // SAFETY: the image is PTX that ends in a zero.
        unsafe { cu!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let gradients = FLOATS.iter().map(|gradient| {
            let for_wires = |step: &str| -> Result<_, CudaError> {
                let names = FLOATS.iter().map(|wire| format!("{step}_{gradient}_{wire}"));
                names.map(|name| find(driver, module, &name)).collect()
            };
            let measure = find(driver, module, &format!("measure_{gradient}"))?;
            Ok(GradientKernels { measure, pack: for_wires("pack")?, unpack: for_wires("unpack")? })
        });
        Ok(Self {
            module: module as usize,
            gradients: gradients.collect::<Result<_, CudaError>>()?,
            total: find(driver, module, "total")?,
            store: find(driver, module, "store")?,
            restate: find(driver, module, "restate")?,
            conclude: find(driver, module, "conclude")?,
        })
    }

    pub(super) fn unload(self, driver: &Driver) {
        // SAFETY: this consumes the only handles to the module and its functions.
        unsafe { (driver.cuModuleUnload)(self.module as CUmodule) };
    }

    pub(super) fn measure(&self, gradient: DType) -> &Kernel<Bucket> {
        &self.gradients[float_index(gradient)].measure
    }

    pub(super) fn pack(&self, gradient: DType, wire: DType) -> &Kernel<Bucket> {
        &self.gradients[float_index(gradient)].pack[float_index(wire)]
    }

    pub(super) fn unpack(&self, gradient: DType, wire: DType) -> &Kernel<Bucket> {
        &self.gradients[float_index(gradient)].unpack[float_index(wire)]
    }
}

fn float_index(dtype: DType) -> usize {
    FLOATS.iter().position(|&float| float == dtype).expect("gradients and wires are floats")
}

fn find<A>(driver: &Driver, module: CUmodule, name: &str) -> Result<Kernel<A>, CudaError> {
    let (mut function, name) = (ptr::null_mut(), CString::new(name).unwrap_or_default());
    // SAFETY: the module is loaded, and the call writes one handle.
    unsafe { cu!(driver, cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
    Ok(Kernel(function as usize, std::marker::PhantomData))
}

impl Bound<'_> {
    /// # Safety
    /// All memory that `blocks` blocks of the kernel reach through `argument` must be there.
    pub(super) unsafe fn launch<A>(
        &self,
        kernel: &Kernel<A>,
        blocks: usize,
        mut argument: A,
        stream: Stream,
    ) -> Result<(), CudaError> {
        if blocks == 0 {
            return Ok(());
        }
        let mut arguments = [(&raw mut argument).cast::<c_void>()];
        let (function, blocks, threads) = (kernel.0 as CUfunction, blocks as u32, THREADS as u32);
        let (arguments, stream, extra) = (arguments.as_mut_ptr(), stream.raw(), ptr::null_mut());
        // SAFETY: `A` is the kernel's argument, which the driver copies. The caller sees to the rest.
        unsafe {
            cu!(
                self.driver,
                cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra)
            )
        }
    }
}
