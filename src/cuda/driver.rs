//! The CUDA driver's entry points.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};
use libloading::os::unix::Library;

use super::library::{entry_points, loader_message, text};
use crate::error::{CudaError, Error};

/// The kernels are PTX 8.0, which came with CUDA 12.0.
const OLDEST_VERSION: c_int = 12000;

entry_points!(Driver {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamIsCapturing(CUstream, *mut c_int);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventDestroy_v2(CUevent);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleUnload(CUmodule);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
});

/// Calls an entry point, and turns its status into a `Result`. It needs an `unsafe` block.
macro_rules! cu {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

pub(super) use cu;

impl Driver {
    /// Loads and initialises the driver, which creates no context.
    pub(super) fn get() -> Result<&'static Self, CudaError> {
        static DRIVER: OnceLock<Result<Driver, CudaError>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, CudaError> {
        // The order is cudarc's, so that both use one library.
        // SAFETY: loading the driver runs only its own initialisers.
        let library =
            unsafe { Library::new("libcuda.so").or_else(|_| Library::new("libcuda.so.1")) }
                .map_err(|error| CudaError::NoDriver(loader_message(&error)))?;
        let driver = Self::resolve(library).map_err(|symbol| CudaError::MissingSymbol {
            library: "libcuda.so.1".into(),
            symbol,
        })?;
        // SAFETY: it takes only flags.
        unsafe { cu!(driver, cuInit(0)) }?;
        match driver.version()? {
            OLDEST_VERSION.. => Ok(driver),
            version => Err(CudaError::TooOld {
                library: "the CUDA driver".into(),
                version: version_text(version),
                needed: version_text(OLDEST_VERSION),
            }),
        }
    }

    #[inline]
    pub(super) fn check(&self, call: &'static str, code: c_int) -> Result<(), CudaError> {
        if code == 0 {
            return Ok(());
        }
        let mut message = ptr::null();
        // SAFETY: the driver stores a static string, or null for a code that it does not know.
        let message = unsafe {
            (self.cuGetErrorString)(code, &mut message);
            text(message)
        };
        Err(CudaError::Driver { call, code, message })
    }

    pub(super) fn version(&self) -> Result<c_int, CudaError> {
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { cu!(self, cuDriverGetVersion(&mut version)) }.map(|()| version)
    }

    pub(super) fn device_count(&self) -> Result<usize, CudaError> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { cu!(self, cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
    }

    pub(super) fn uuid(&self, device: CUdevice) -> Result<[u8; 16], CudaError> {
        let mut uuid = [0; 16];
        // SAFETY: a `CUuuid` is 16 bytes.
        unsafe { cu!(self, cuDeviceGetUuid_v2(&mut uuid, device)) }.map(|()| uuid)
    }
}

/// Lets `?` mix cudarc's calls with this crate's.
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let message = error.error_string().map(|text| text.to_string_lossy().into_owned());
        CudaError::Driver {
            call: "cudarc",
            code: error.0 as i32,
            message: message.unwrap_or_default(),
        }
        .into()
    }
}

pub(super) fn version_text(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}
