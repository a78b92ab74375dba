//! What the commands need to know about GPUs, in a build with or without CUDA.

use serde::{Deserialize, Serialize};

use crate::{Group, Result};

/// The GPUs that one process sees, and its software for them.
#[derive(Serialize, Deserialize)]
pub(super) struct Inventory {
    /// In order of ordinal.
    pub(super) gpus: Vec<Gpu>,
    /// The version, or why there is none.
    pub(super) driver: Result<String, String>,
    /// The version and path, or why there is none.
    pub(super) nccl: Result<(String, String), String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Gpu {
    pub(super) name: String,
    pub(super) uuid: String,
    pub(super) memory: u64,
}

#[cfg(feature = "cuda")]
mod with_cuda {
    use super::{Gpu, Group, Inventory, Result};
    use crate::cuda;

    pub(in crate::cli) fn count() -> usize {
        cuda::device_count()
    }

    pub(in crate::cli) fn inventory() -> Inventory {
        let survey = cuda::survey();
        let gpus = survey.driver.iter().flat_map(|driver| &driver.gpus);
        Inventory {
            gpus: gpus
                .map(|gpu| Gpu {
                    name: gpu.name.clone(),
                    uuid: gpu.uuid.clone(),
                    memory: gpu.memory,
                })
                .collect(),
            driver: survey.driver.map(|driver| driver.version).map_err(|error| error.to_string()),
            nccl: survey
                .nccl
                .map(|nccl| (nccl.version, nccl.path.display().to_string()))
                .map_err(|error| error.to_string()),
        }
    }

    /// Forms an NCCL communicator over `group` and passes a barrier on it.
    pub(in crate::cli) fn test(group: &Group, ordinal: usize) -> Result<()> {
        group.attach_cuda(ordinal)?.barrier()?.wait()
    }
}
#[cfg(feature = "cuda")]
pub(super) use with_cuda::{count, inventory, test};

#[cfg(not(feature = "cuda"))]
mod without_cuda {
    use super::{Group, Inventory, Result};

    const ABSENT: &str = "this build of allhands has no CUDA";

    pub(in crate::cli) fn count() -> usize {
        0
    }

    pub(in crate::cli) fn inventory() -> Inventory {
        Inventory { gpus: Vec::new(), driver: Err(ABSENT.to_owned()), nccl: Err(ABSENT.to_owned()) }
    }

    pub(in crate::cli) fn test(_: &Group, _: usize) -> Result<()> {
        Err(crate::Error::Config(ABSENT.to_owned()))
    }
}
#[cfg(not(feature = "cuda"))]
pub(super) use without_cuda::{count, inventory, test};
