//! Collectives on serde values.

use std::any::type_name;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Group, Result};

/// Values travel as postcard, which does not describe itself. So all ranks must use one type, and
/// it cannot be one that inspects its input, such as an untagged enum or `serde_json::Value`.
impl Group {
    /// Gives every rank the value of each rank, in rank order.
    pub fn all_gather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let (bytes, lengths) = encode(self, "all_gather_values", Some(value))?;
        let mut all = vec![0; lengths.iter().sum()];
        self.all_gather_uneven(&bytes, &mut all, &lengths)?;
        decode_all(&all, &lengths)
    }

    /// Gives `root` the value of each rank, in rank order, and the others `None`.
    pub fn gather_values<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        root: usize,
    ) -> Result<Option<Vec<T>>> {
        // Checks the root, and that all ranks name the same one.
        self.broadcast::<u8>(&mut [], root)?;
        let (bytes, mut lengths) = encode(self, "gather_values", Some(value))?;
        let mut sent = vec![0; self.size()];
        sent[root] = bytes.len();
        if self.rank() != root {
            lengths.fill(0);
        }
        let mut all = vec![0; lengths.iter().sum()];
        self.all_to_all_uneven(&bytes, &sent, &mut all, &lengths)?;
        (self.rank() == root).then(|| decode_all(&all, &lengths)).transpose()
    }

    /// Replaces `value` by that of `root`.
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        value: &mut T,
        root: usize,
    ) -> Result<()> {
        let (mut bytes, lengths) =
            encode(self, "broadcast_value", (self.rank() == root).then_some(&*value))?;
        bytes.resize(lengths.get(root).copied().unwrap_or(0), 0);
        self.broadcast(&mut bytes, root)?;
        // On the root too, so that all ranks end with the same value or the same error.
        *value = decode(&bytes, root)?;
        Ok(())
    }
}

/// This rank's bytes, and the length of every rank's. If any rank cannot encode, or differs in its
/// `call` or type, all fail.
fn encode<T: Serialize>(
    group: &Group,
    call: &str,
    value: Option<&T>,
) -> Result<(Vec<u8>, Vec<usize>)> {
    const FAILED: usize = usize::MAX;
    let bytes = value.map_or(Ok(Vec::new()), postcard::to_stdvec);
    let kind =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((call, type_name::<T>())) as usize;
    let mut heads = vec![[0; 2]; group.size()];
    group.all_gather(&[[kind, bytes.as_ref().map_or(FAILED, Vec::len)]], &mut heads)?;
    if let Some(other) = heads.iter().position(|&[theirs, _]| theirs != kind) {
        let (rank, name) = (group.rank(), type_name::<T>());
        return Err(Error::InvalidArgument(format!(
            "rank {rank} called {call} with {name}, but rank {other} has another call or type"
        )));
    }
    let lengths: Vec<_> = heads.into_iter().map(|[_, len]| len).collect();
    let failure = |rank, detail: String| {
        Error::InvalidArgument(format!(
            "rank {rank} could not encode its {}{detail}",
            type_name::<T>()
        ))
    };
    let bytes = bytes.map_err(|error| failure(group.rank(), format!(": {error}")))?;
    match lengths.iter().position(|&len| len == FAILED) {
        Some(rank) => Err(failure(rank, String::new())),
        None => Ok((bytes, lengths)),
    }
}

fn decode_all<T: DeserializeOwned>(mut bytes: &[u8], lengths: &[usize]) -> Result<Vec<T>> {
    let next = |(rank, &len)| {
        let value;
        (value, bytes) = bytes.split_at(len);
        decode(value, rank)
    };
    lengths.iter().enumerate().map(next).collect()
}

fn decode<T: DeserializeOwned>(bytes: &[u8], rank: usize) -> Result<T> {
    let problem = match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => return Ok(value),
        Ok(_) => "bytes are left over".to_owned(),
        Err(postcard::Error::WontImplement) => {
            "that type needs a self-describing format".to_owned()
        }
        Err(error) => error.to_string(),
    };
    let name = type_name::<T>();
    Err(Error::InvalidArgument(format!(
        "could not decode rank {rank}'s value as {name}: {problem}"
    )))
}
