//! The challenge and response that opens every connection, without I/O.
//!
//! The listener sends a [`Challenge`], the dialler a [`Response`], and the listener its own proof.
//! Each proof is an HMAC-SHA-256 over its side, both nonces, the generation and the claim.

use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::frame;
use crate::error::Refusal;

const MAGIC: [u8; 8] = *b"allhands";
/// Raised whenever any message or the layout of shared memory changes.
const PROTOCOL: u32 = 1;

pub(crate) type Nonce = [u8; 16];
type Proof = [u8; 32];

/// What both ends of a connection must have in common.
#[derive(Clone)]
pub(crate) struct Credentials {
    pub(crate) secret: Arc<[u8]>,
    /// Tells this listener from an earlier or a later one at the same address. Not secret.
    pub(crate) generation: u128,
}

/// Which of the connections between two ranks carries the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    Collectives,
    /// Messages that the rank which names the lane sends.
    Outgoing,
    /// Messages that it receives.
    Incoming,
}

impl Lane {
    /// The same connection, as its other end names it.
    pub(crate) fn reversed(self) -> Self {
        match self {
            Self::Collectives => Self::Collectives,
            Self::Outgoing => Self::Incoming,
            Self::Incoming => Self::Outgoing,
        }
    }
}

/// What the dialler wants the connection for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Claim {
    Rendezvous,
    Control { rank: usize },
    Memory,
    Data { rank: usize, lane: Lane },
}

impl Claim {
    /// Whether frames follow the handshake, rather than raw bytes.
    pub(crate) fn is_framed(self) -> bool {
        matches!(self, Self::Rendezvous | Self::Control { .. })
    }
}

/// The start of a challenge, which every version keeps.
#[derive(Serialize, Deserialize)]
struct Greeting {
    magic: [u8; 8],
    protocol: u32,
}

#[derive(Serialize, Deserialize)]
struct Challenge {
    greeting: Greeting,
    generation: u128,
    nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
struct Response {
    nonce: Nonce,
    claim: Claim,
    proof: Proof,
}

/// Why a handshake ended without a connection.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Rejection {
    /// The other end does not speak this protocol.
    Junk,
    /// The listener belongs to another generation.
    Stale,
    Refused(Refusal),
}

/// One end of a handshake.
pub(crate) struct Handshake {
    credentials: Credentials,
    nonce: Nonce,
    state: State,
}

enum State {
    Listening,
    Dialled(Claim),
    Responded(Claim, Nonce),
}

impl Handshake {
    /// The listener's end. Its first frame is appended to `output`.
    pub(crate) fn listen(credentials: Credentials, nonce: Nonce, output: &mut Vec<u8>) -> Self {
        let greeting = Greeting { magic: MAGIC, protocol: PROTOCOL };
        let generation = credentials.generation;
        output.extend(frame::encode(&Challenge { greeting, generation, nonce }));
        Self { credentials, nonce, state: State::Listening }
    }

    pub(crate) fn dial(credentials: Credentials, nonce: Nonce, claim: Claim) -> Self {
        Self { credentials, nonce, state: State::Dialled(claim) }
    }

    /// Takes a frame's body and appends any answer to `output`. Gives the claim once the other end
    /// has proved the secret.
    pub(crate) fn handle(
        &mut self,
        body: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<Option<Claim>, Rejection> {
        match self.state {
            State::Dialled(claim) => {
                let theirs = self.read_challenge(body)?;
                let proof = finish(self.mac(b"dial", theirs, self.nonce, claim));
                output.extend(frame::encode(&Response { nonce: self.nonce, claim, proof }));
                self.state = State::Responded(claim, theirs);
                Ok(None)
            }
            State::Listening => {
                let Response { nonce, claim, proof } =
                    frame::decode(body).ok_or(Rejection::Junk)?;
                let proved =
                    self.mac(b"dial", self.nonce, nonce, claim).verify_slice(&proof).is_ok();
                let ours = proved.then(|| finish(self.mac(b"door", self.nonce, nonce, claim)));
                output.extend(frame::encode(&ours));
                proved.then_some(Some(claim)).ok_or(Rejection::Refused(Refusal::Secret))
            }
            State::Responded(claim, theirs) => {
                let proof: Option<Proof> = frame::decode(body).ok_or(Rejection::Junk)?;
                let mac = self.mac(b"door", theirs, self.nonce, claim);
                let proved = proof.is_some_and(|proof| mac.verify_slice(&proof).is_ok());
                proved.then_some(Some(claim)).ok_or(Rejection::Refused(Refusal::Secret))
            }
        }
    }

    fn read_challenge(&self, body: &[u8]) -> Result<Nonce, Rejection> {
        match frame::decode(body) {
            Some(Greeting { magic: MAGIC, protocol: PROTOCOL }) => {}
            Some(Greeting { magic: MAGIC, protocol: theirs }) => {
                return Err(Rejection::Refused(Refusal::Version { ours: PROTOCOL, theirs }));
            }
            _ => return Err(Rejection::Junk),
        }
        let challenge: Challenge = frame::decode(body).ok_or(Rejection::Junk)?;
        let current = challenge.generation == self.credentials.generation;
        current.then_some(challenge.nonce).ok_or(Rejection::Stale)
    }

    fn mac(&self, side: &[u8; 4], listener: Nonce, dialler: Nonce, claim: Claim) -> Hmac<Sha256> {
        let Credentials { secret, generation } = &self.credentials;
        let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
        mac.chain_update(frame::encode(&(side, listener, dialler, generation, claim)))
    }
}

fn finish(mac: Hmac<Sha256>) -> Proof {
    mac.finalize().into_bytes().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLAIM: Claim = Claim::Control { rank: 3 };
    type Outcome = Result<Option<Claim>, Rejection>;

    fn credentials(secret: &str, generation: u128) -> Credentials {
        Credentials { secret: secret.as_bytes().into(), generation }
    }

    fn deliver(to: &mut Handshake, frame: &[u8]) -> (Outcome, Vec<u8>) {
        let mut output = Vec::new();
        (to.handle(&frame[4..], &mut output), output)
    }

    fn listener(nonce: u8) -> (Handshake, Vec<u8>) {
        let mut challenge = Vec::new();
        (Handshake::listen(credentials("secret", 1), [nonce; 16], &mut challenge), challenge)
    }

    fn shake(secret: &str) -> [Outcome; 2] {
        let (mut listener, challenge) = listener(1);
        let mut dialler = Handshake::dial(credentials(secret, 1), [2; 16], CLAIM);
        let (_, response) = deliver(&mut dialler, &challenge);
        let (admitted, proof) = deliver(&mut listener, &response);
        [admitted, deliver(&mut dialler, &proof).0]
    }

    #[test]
    fn only_a_shared_secret_opens_the_door() {
        assert_eq!(shake("secret"), [Ok(Some(CLAIM)), Ok(Some(CLAIM))]);
        assert_eq!(shake("other"), [(); 2].map(|()| Err(Rejection::Refused(Refusal::Secret))));
    }

    #[test]
    fn a_recorded_response_does_not_open_another_connection() {
        let mut dialler = Handshake::dial(credentials("secret", 1), [2; 16], CLAIM);
        let (_, response) = deliver(&mut dialler, &listener(1).1);
        let (outcome, _) = deliver(&mut listener(9).0, &response);
        assert_eq!(outcome, Err(Rejection::Refused(Refusal::Secret)));
    }

    #[test]
    fn another_generation_or_version_gets_no_response() {
        let mut dialler = Handshake::dial(credentials("secret", 2), [2; 16], CLAIM);
        assert_eq!(deliver(&mut dialler, &listener(1).1), (Err(Rejection::Stale), vec![]));
        let newer = frame::encode(&Greeting { magic: MAGIC, protocol: PROTOCOL + 1 });
        let refusal = Refusal::Version { ours: PROTOCOL, theirs: PROTOCOL + 1 };
        assert_eq!(deliver(&mut dialler, &newer), (Err(Rejection::Refused(refusal)), vec![]));
    }
}
