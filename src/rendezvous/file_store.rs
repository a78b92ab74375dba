//! A store on a shared disk.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::lookup::within;
use super::store::{MAX_VALUE, Store};
use crate::deadline::Deadline;

/// Keeps each key in a file of its own, named `<path>.<digest of the key>`, or inside `path` if
/// that is a directory. So it needs no locks, which network file systems often lack, and whatever
/// is at `path` itself is never overwritten.
pub(crate) struct FileStore {
    path: PathBuf,
}

impl FileStore {
    pub(crate) fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// Runs `access` on the file of `key`, under a timeout because a network disk can hang.
    fn with_file<T: Send + 'static>(
        &self,
        key: &str,
        timeout: Duration,
        access: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let digest = Sha256::digest(key);
        let suffix: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let path = self.path.clone();
        within(Deadline::after(timeout), move || {
            let path = path::absolute(path)?;
            let stem = if path.is_dir() { path.join("allhands") } else { path };
            access(&with_suffix(&stem, &suffix))
        })
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", self.path.display())))
    }
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8], timeout: Duration) -> io::Result<()> {
        let value = value.to_vec();
        self.with_file(key, timeout, move |file| {
            if value.is_empty() {
                if_present(fs::remove_file(file)).map(drop)
            } else {
                replace(file, &value)
            }
        })
    }

    fn get(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.with_file(key, timeout, |file| {
            // Opening the directory makes NFS forget that the file was absent a moment ago.
            file.parent().map(File::open).transpose()?;
            let mut value = Vec::new();
            let read =
                File::open(file).and_then(|file| file.take(MAX_VALUE).read_to_end(&mut value));
            Ok(if_present(read)?.map(|_| value))
        })
    }
}

/// Readers see the old value or the new one, never a part. Only the owner may read the secret in it.
fn replace(file: &Path, value: &[u8]) -> io::Result<()> {
    let nonce = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let draft = with_suffix(file, &format!("{nonce:x}"));
    let mut writer = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = writer.write_all(value);
    // NFS sends the data to the server on close.
    drop(writer);
    written.and_then(|()| fs::rename(&draft, file)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{suffix}"));
    name.into()
}

/// NFS reports a file that another host has just replaced as stale.
fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
    match result {
        Err(error) if matches!(error.kind(), NotFound | StaleNetworkFileHandle) => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn values_are_private_and_leave_nothing_once_cleared() {
        let directory = tempfile::tempdir().unwrap();
        let store = FileStore::new(directory.path());
        assert_eq!(store.get("a/b", TIMEOUT).unwrap(), None);
        store.set("a/b", b"old", TIMEOUT).unwrap();
        store.set("a/b", b"new", TIMEOUT).unwrap();
        assert_eq!(store.get("a/b", TIMEOUT).unwrap().unwrap(), b"new");
        assert_eq!(store.get("other", TIMEOUT).unwrap(), None);
        let file = fs::read_dir(&directory).unwrap().next().unwrap().unwrap();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        store.set("a/b", b"", TIMEOUT).unwrap();
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }

    #[test]
    fn a_file_at_the_path_is_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("weights.bin");
        fs::write(&path, "precious").unwrap();
        FileStore::new(&path).set("key", b"card", TIMEOUT).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), "precious");
    }

    #[test]
    fn a_missing_directory_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let error = FileStore::new(directory.path().join("absent/job")).get("key", TIMEOUT);
        assert!(error.unwrap_err().to_string().contains("absent/job"));
    }
}
