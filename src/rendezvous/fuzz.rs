//! What must hold for any bytes from the network. `cargo fuzz` searches for inputs that break it,
//! and `cargo test` tries seeded ones.

use super::frame::{self, Decoder, MEMBER_LIMIT, STRANGER_LIMIT};
use super::handshake::{Claim, Credentials, Handshake, Lane};
use super::protocol::{Notice, Report};
use super::secret::digest;
use super::venue::Card;

/// However a stream is cut up, the decoder finds the frames that a plain reading does, reserves
/// little beyond what has arrived, and no body makes decoding or printing it panic.
pub fn frames(input: &[u8]) {
    let Some((&[piece, limit], stream)) = input.split_first_chunk() else { return };
    let limit = if limit % 2 == 0 { STRANGER_LIMIT } else { MEMBER_LIMIT };

    let (mut rest, mut expected, mut is_too_large) = (stream, Vec::new(), false);
    while let Some((prefix, after)) = rest.split_first_chunk() {
        let len = u32::from_le_bytes(*prefix) as usize;
        is_too_large = len > limit;
        let Some((body, after)) = after.split_at_checked(len).filter(|_| !is_too_large) else {
            break;
        };
        expected.push(body);
        rest = after;
    }

    let (mut rest, mut decoder, mut found, mut was_refused) =
        (stream, Decoder::default(), Vec::new(), false);
    while !rest.is_empty() && !was_refused {
        let space = decoder.space();
        assert!((1..=frame::STEP).contains(&space.len()));
        let (now, later) = rest.split_at(space.len().min(usize::from(piece) + 1).min(rest.len()));
        space[..now.len()].copy_from_slice(now);
        was_refused = decoder.advance(now.len(), limit).map(|body| found.extend(body)).is_err();
        rest = later;
    }
    assert_eq!(found, expected);
    assert_eq!(was_refused, is_too_large);

    for body in expected.into_iter().chain([stream]) {
        drop((frame::decode::<Report>(body), frame::decode::<Card>(body)));
        match frame::decode(body) {
            Some(Notice::Failed(cause)) => drop(cause.to_string()),
            Some(Notice::Refused(refusal)) => drop(refusal.to_string()),
            _ => {}
        }
    }
}

/// Whatever is changed in the three messages on their way, neither end accepts a wrong secret or
/// another claim, and the dialler never trusts a listener that turned it away.
pub fn handshake(input: &[u8]) {
    const CLAIM: Claim = Claim::Data { rank: 300, lane: Lane::Outgoing };
    let Some((&flags, mut changes)) = input.split_first() else { return };
    let same_secret = flags & 1 == 0;
    let credentials = |secret: &[u8]| Credentials { secret: secret.into(), generation: 7 };
    // As on a real connection the nonces are new, so a proof learned from another input is useless.
    let nonce = |end: &str| digest(&(end, input)).to_le_bytes();
    let mut wire = Vec::new();
    let mut listener = Handshake::listen(credentials(b"ours"), nonce("listener"), &mut wire);
    let mut dialler = Handshake::dial(
        credentials(if same_secret { b"ours" } else { b"else" }),
        nonce("dialler"),
        CLAIM,
    );

    let mut is_untouched = true;
    // Each change is a length and that many bytes, which replace the message or are XORed into it.
    let mut deliver = |to: &mut Handshake, replace: bool| {
        let sent = std::mem::take(&mut wire).get(4..).unwrap_or_default().to_vec();
        assert!(sent.len() <= STRANGER_LIMIT);
        let len = changes.split_off_first().map_or(0, |&len| usize::from(len).min(changes.len()));
        let mut body = if replace { Vec::new() } else { sent.clone() };
        body.resize(body.len().max(len), 0);
        let change = changes.split_off(..len).unwrap_or_default();
        body.iter_mut().zip(change).for_each(|(byte, change)| *byte ^= change);
        is_untouched &= body == sent;
        to.handle(&body, &mut wire).unwrap_or_default()
    };
    assert_eq!(deliver(&mut dialler, flags & 2 != 0), None);
    let admitted = deliver(&mut listener, flags & 4 != 0);
    let connected = deliver(&mut dialler, flags & 8 != 0);

    assert!(admitted.is_none() || (same_secret && admitted == Some(CLAIM)));
    assert!(connected.is_none() || connected == admitted);
    assert!(connected.is_some() || !(same_secret && is_untouched));
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Mostly zeros and small numbers, which make plausible lengths and leave messages nearly whole.
    fn input() -> impl Strategy<Value = Vec<u8>> {
        vec(prop_oneof![6 => Just(0), 2 => 0..12_u8, 1 => any::<u8>()], 0..300)
    }

    /// The fuzzer learned this valid response, and got in with it while the nonces were fixed.
    #[test]
    fn a_response_from_another_connection_is_useless() {
        let proof = b"\x3f\x4f\xb3\xc4\x5b\x2e\xec\xdb\xa8\xd8\x7d\x3c\xc1\xb3\x3a\x43\
                      \x87\x8f\xe5\x49\x4e\x25\x98\xe1\xc4\x92\x86\x53\x08\x8c\xc0\x84";
        super::handshake(&[&[5, 0, 52][..], &[2; 16], &[3, 0xac, 2, 1], proof].concat());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_stream_confuses_the_decoder(input in input()) {
            super::frames(&input);
        }

        #[test]
        fn no_tampering_opens_the_door(input in input()) {
            super::handshake(&input);
        }
    }
}
