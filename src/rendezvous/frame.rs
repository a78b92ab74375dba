//! Control messages on a stream: a 32-bit length, then that many bytes of postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest frame from a connection that has not proved the secret.
pub(crate) const STRANGER_LIMIT: usize = 256;
/// The largest frame from a rank: enough for the roster of the largest group.
pub(crate) const MEMBER_LIMIT: usize = 64 << 20;

const PREFIX: usize = size_of::<u32>();
/// The buffer grows by at most this much beyond what has really arrived.
pub(super) const STEP: usize = 16 << 10;

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; PREFIX]).expect("messages serialise");
    let len = (frame.len() - PREFIX) as u32;
    frame[..PREFIX].copy_from_slice(&len.to_le_bytes());
    frame
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Option<T> {
    postcard::from_bytes(body).ok()
}

/// A frame announced more bytes than the limit.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TooLarge;

/// Collects one frame at a time. It never asks for bytes beyond it, so that a connection can go
/// on to carry raw data.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    buffer: Vec<u8>,
    filled: usize,
}

impl Decoder {
    /// Where the next bytes go. Never empty.
    pub(crate) fn space(&mut self) -> &mut [u8] {
        let end = (PREFIX + self.announced().unwrap_or(0)).min(self.filled + STEP);
        self.buffer.resize(end, 0);
        &mut self.buffer[self.filled..]
    }

    /// Takes note of `count` bytes written to [`Self::space`], and gives a body once it is whole.
    pub(crate) fn advance(
        &mut self,
        count: usize,
        limit: usize,
    ) -> Result<Option<Vec<u8>>, TooLarge> {
        self.filled += count;
        match self.announced() {
            Some(len) if len > limit => Err(TooLarge),
            Some(len) if self.filled == PREFIX + len => {
                Ok(Some(std::mem::take(self).buffer.split_off(PREFIX)))
            }
            _ => Ok(None),
        }
    }

    fn announced(&self) -> Option<usize> {
        self.buffer[..self.filled].first_chunk().map(|prefix| u32::from_le_bytes(*prefix) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(mut stream: &[u8], piece: usize, limit: usize) -> Result<Vec<Vec<u8>>, TooLarge> {
        let (mut decoder, mut bodies) = (Decoder::default(), Vec::new());
        while !stream.is_empty() {
            let space = decoder.space();
            let count = space.len().min(piece).min(stream.len());
            space[..count].copy_from_slice(stream.split_off(..count).unwrap());
            bodies.extend(decoder.advance(count, limit)?);
        }
        Ok(bodies)
    }

    #[test]
    fn frames_survive_any_fragmentation() {
        let texts = ["", "short", &"long".repeat(20_000)];
        let stream: Vec<u8> = texts.iter().flat_map(encode).collect();
        for piece in [1, 3, 4, 5, 4096, usize::MAX] {
            let bodies = feed(&stream, piece, MEMBER_LIMIT).unwrap();
            let decoded: Vec<String> = bodies.iter().map(|body| decode(body).unwrap()).collect();
            assert_eq!(decoded, texts);
        }
    }

    #[test]
    fn a_huge_frame_is_refused_at_its_prefix() {
        assert_eq!(feed(&u32::MAX.to_le_bytes(), 1, STRANGER_LIMIT), Err(TooLarge));
    }
}
