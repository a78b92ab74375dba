//! Finding NCCL, and its entry points.

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::{env, fmt, fs, mem, ptr};

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use cudarc::nccl::sys::{ncclComm_t, ncclResult_t};
use libloading::os::unix::{Library, RTLD_LAZY};

use super::communicator::{Config, UniqueId};
use super::library::{entry_points, loader_message, text};
use crate::error::CudaError;
use crate::sys::lock;

const FILE: &str = "libnccl.so.2";
/// The oldest release whose non-blocking calls and abort this crate has been checked against.
const OLDEST_VERSION: Version = Version(22200);

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

entry_points!(EntryPoints {
    ncclGetVersion(*mut c_int);
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId);
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, UniqueId, c_int, *mut Config);
    ncclCommGetAsyncError(ncclComm_t, *mut c_int);
    ncclCommCount(ncclComm_t, *mut c_int);
    ncclCommFinalize(ncclComm_t);
    ncclCommDestroy(ncclComm_t);
    ncclCommAbort(ncclComm_t);
    ncclGroupStart();
    ncclGroupEnd();
    ncclAllReduce(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, ncclComm_t, CUstream);
    ncclReduce(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, c_int, ncclComm_t, CUstream);
    ncclReduceScatter(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, ncclComm_t, CUstream);
    ncclAllGather(CUdeviceptr, CUdeviceptr, usize, c_int, ncclComm_t, CUstream);
    ncclBroadcast(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, ncclComm_t, CUstream);
    ncclSend(CUdeviceptr, usize, c_int, c_int, ncclComm_t, CUstream);
    ncclRecv(CUdeviceptr, usize, c_int, c_int, ncclComm_t, CUstream);
});

/// Adds a Python `site-packages` folder to the places where NVIDIA's NCCL package is sought.
pub fn search_for_nccl_in(site_packages: impl Into<PathBuf>) {
    lock(&PACKAGE_FOLDERS).push(site_packages.into());
}

/// A release of NCCL, as `ncclGetVersion` gives it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Up to 2.8, the minor number had one digit.
        let major = if self.0 < 10000 { 1000 } else { 10000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

pub(crate) struct Nccl {
    pub(super) api: EntryPoints,
    pub(super) path: PathBuf,
    pub(crate) version: Version,
}

impl Nccl {
    pub(crate) fn get() -> Result<&'static Self, CudaError> {
        static NCCL: OnceLock<Nccl> = OnceLock::new();
        // A failure is not kept, since Python may yet load the library or name its folder.
        NCCL.get().map_or_else(|| Self::find().map(|nccl| NCCL.get_or_init(|| nccl)), Ok)
    }

    fn find() -> Result<Self, CudaError> {
        if let Some(path) = env::var_os("ALLHANDS_NCCL").filter(|path| !path.is_empty()) {
            let path = PathBuf::from(path);
            return Self::load(if path.is_dir() { path.join(FILE) } else { path }.as_os_str());
        }
        // The bare name gives a copy that is already loaded, such as torch's, or else the system's.
        let mut error = match Self::load(FILE.as_ref()) {
            Ok(nccl) => return Ok(nccl),
            Err(error) => error,
        };
        let packages =
            package_folders().into_iter().map(|at| at.join("nvidia/nccl/lib").join(FILE));
        for path in packages.filter(|path| path.exists()) {
            match Self::load(path.as_os_str()) {
                Ok(nccl) => return Ok(nccl),
                Err(later) => error = later,
            }
        }
        Err(error)
    }

    fn load(name: &OsStr) -> Result<Self, CudaError> {
        // SAFETY: loading NCCL runs only its own initialisers.
        let library = unsafe { Library::open(Some(name), RTLD_LAZY) }
            .map_err(|error| CudaError::NoNccl(loader_message(&error)))?;
        let api = EntryPoints::resolve(library).map_err(|symbol| CudaError::MissingSymbol {
            library: name.display().to_string(),
            symbol,
        })?;
        let mut version = Version(0);
        // SAFETY: one call writes an integer. The other fills `origin`, for which zeros are valid,
        // with a string that lives as long as the library.
        let path = unsafe {
            (api.ncclGetVersion)(&mut version.0);
            let mut origin: libc::Dl_info = mem::zeroed();
            libc::dladdr(api.ncclGetVersion as *const c_void, &mut origin);
            text(origin.dli_fname)
        };
        if version < OLDEST_VERSION {
            let (version, needed) = (version.to_string(), OLDEST_VERSION.to_string());
            return Err(CudaError::TooOld { library: format!("NCCL ({path})"), version, needed });
        }
        Ok(Self { api, path: path.into(), version })
    }

    /// Each one costs a thread and a socket until all its ranks have connected.
    pub(crate) fn unique_id(&self) -> Result<UniqueId, CudaError> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes 128 bytes.
        self.check("ncclGetUniqueId", unsafe { (self.api.ncclGetUniqueId)(&mut id) }).map(|_| id)
    }

    /// `Ok(false)` while the call is in progress.
    #[inline]
    pub(super) fn check(&self, call: &'static str, code: c_int) -> Result<bool, CudaError> {
        if code == ncclResult_t::ncclSuccess as c_int {
            return Ok(true);
        }
        if code == ncclResult_t::ncclInProgress as c_int {
            return Ok(false);
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let (summary, detail) = unsafe {
            (
                text((self.api.ncclGetErrorString)(code)),
                text((self.api.ncclGetLastError)(ptr::null_mut())),
            )
        };
        let message = if detail.is_empty() { summary } else { format!("{summary}: {detail}") };
        Err(CudaError::Nccl { call, code, message })
    }
}

/// Where pip may have put packages: the active environment's folders, those of each Python on the
/// path, and the user's own.
fn package_folders() -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).filter_map(|bin| bin.parent().map(Path::to_owned));
    let own = env::home_dir().map(|home| home.join(".local"));
    let mut folders = lock(&PACKAGE_FOLDERS).clone();
    for prefix in active.map(PathBuf::from).chain(on_path).chain(own) {
        let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
        let pythons =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
        // Ranks have to agree on the version, so the order must not be the file system's.
        let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
        pythons.sort();
        for python in pythons {
            folders.extend(["site-packages", "dist-packages"].map(|name| python.join(name)));
        }
    }
    folders
}
