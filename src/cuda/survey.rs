//! What this process would find if it attached a GPU.

use std::path::PathBuf;

use super::driver::{Driver, cu, version_text};
use super::library::text;
use super::nccl::Nccl;
use crate::error::CudaError;

/// The driver and NCCL that this process would use, or why it has none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The CUDA driver.
    pub driver: Result<DriverInfo, CudaError>,
    /// NCCL, which loads without a driver too.
    pub nccl: Result<NcclInfo, CudaError>,
}

/// A working CUDA driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The newest CUDA that it supports, such as `13.0`.
    pub version: String,
    /// The GPUs that this process may use.
    pub gpus: Vec<GpuInfo>,
}

/// One visible GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its number in this process.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Its identity, as `nvidia-smi -L` prints it.
    pub uuid: String,
    /// Its memory in bytes.
    pub memory: u64,
}

/// A usable NCCL.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NcclInfo {
    /// The file that was loaded.
    pub path: PathBuf,
    /// Its release, such as `2.28.9`.
    pub version: String,
}

/// Loads the driver and NCCL, and describes them. It creates no context.
pub fn survey() -> Survey {
    let nccl = Nccl::get()
        .map(|nccl| NcclInfo { path: nccl.path.clone(), version: nccl.version.to_string() });
    Survey { driver: Driver::get().and_then(describe), nccl }
}

/// How many GPUs this process may use: none without a driver. It creates no context.
pub fn device_count() -> usize {
    Driver::get().and_then(Driver::device_count).unwrap_or(0)
}

fn describe(driver: &Driver) -> Result<DriverInfo, CudaError> {
    let gpus = (0..driver.device_count()?).map(|ordinal| {
        let (mut device, mut name, mut memory) = (0, [0; 256], 0);
        // SAFETY: each call writes within its output, and the name's last byte stays zero.
        let name = unsafe {
            cu!(driver, cuDeviceGet(&mut device, ordinal as _))?;
            cu!(driver, cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            cu!(driver, cuDeviceTotalMem_v2(&mut memory, device))?;
            text(name.as_ptr())
        };
        Ok(GpuInfo { ordinal, name, uuid: uuid_text(driver.uuid(device)?), memory: memory as u64 })
    });
    let gpus = gpus.collect::<Result<_, CudaError>>()?;
    Ok(DriverInfo { version: version_text(driver.version()?), gpus })
}

pub(super) fn uuid_text(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
