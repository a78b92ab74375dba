//! Random values, digests, and the per-user key that serves where nothing gives a job its secret.

use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::{env, fs};

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::frame;
use crate::error::{Error, Result};

pub(crate) fn random<T: bytemuck::Pod>() -> T {
    let mut value = T::zeroed();
    getrandom::fill(bytemuck::bytes_of_mut(&mut value)).expect("Linux has a source of randomness");
    value
}

/// A name for `value` that every rank works out alike.
pub(crate) fn digest(value: &impl Serialize) -> u128 {
    bytemuck::pod_read_unaligned(&Sha256::digest(frame::encode(value))[..16])
}

pub(crate) fn user_key() -> Result<Vec<u8>> {
    let no_key =
        |why| Error::Config(format!("{why}; set ALLHANDS_TOKEN to one value on every rank"));
    let home =
        env::home_dir().ok_or_else(|| no_key("there is no home for a key file".to_owned()))?;
    let folder = home.join(".config/allhands");
    read_or_create(&folder).map_err(|error| {
        no_key(format!("the key file {} is unusable: {error}", folder.join("key").display()))
    })
}

fn read_or_create(folder: &Path) -> io::Result<Vec<u8>> {
    let path = folder.join("key");
    if !path.try_exists()? {
        // Linking a finished file lets one of many racing ranks win, and the rest read its key.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let draft = folder.join(format!("key.{:032x}", random::<u128>()));
        let mut file =
            fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        let linked = writeln!(file, "{:032x}{:032x}", random::<u128>(), random::<u128>())
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::hard_link(&draft, &path));
        fs::remove_file(&draft)?;
        if linked.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AlreadyExists) {
            linked?;
        }
    }
    match fs::read(&path)?.trim_ascii() {
        [] => Err(io::Error::other("it is empty")),
        key => Ok(key.to_vec()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn racing_ranks_make_one_private_key() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("new");
        let keys = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(|| read_or_create(&folder)))
                .map(|rank| rank.join().unwrap().unwrap())
        });
        assert!(keys.iter().all(|key| key.len() == 64 && *key == keys[0]));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert_eq!(fs::metadata(folder.join("key")).unwrap().permissions().mode() & 0o777, 0o600);
    }
}
