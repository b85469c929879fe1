//! Packets: a version byte, a postcard header, a payload, and a keyed BLAKE3 tag over all three.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Address, MAX_MESSAGE, MAX_RAILS, PeerId};

const VERSION: u8 = 1;
const TAG: usize = blake3::OUT_LEN;

/// Messages travel in chunks of this size; only the last may be shorter.
pub(crate) const CHUNK: usize = 64 << 10;
pub(crate) const MAX_PACKET: usize = CHUNK + 1024;

/// How many chunks carry a message. An empty message still takes one.
pub(crate) fn chunk_count(length: usize) -> usize {
    length.div_ceil(CHUNK).max(1)
}

/// Where a chunk lies in its message.
pub(crate) fn chunk_range(length: usize, index: usize) -> std::ops::Range<usize> {
    index * CHUNK..length.min((index + 1) * CHUNK)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub from: PeerId,
    pub to: PeerId,
    /// Names the sender's state for this peer. It rises each time that state is made anew.
    pub from_session: u64,
    /// The receiver's session, or 0 if unknown. Quoting it proves that the packet is not older.
    pub to_session: u64,
    /// Which of the sender's links this is, and the packet's number on it, from 1.
    pub link: u8,
    pub number: u64,
    /// The sender will send no message below this one.
    pub floor: u64,
    /// The sender has delivered or skipped all of the receiver's messages below this one.
    pub delivered: u64,
    /// The sender has unacknowledged messages, and so needs the way back kept open.
    pub waiting: bool,
    /// What the sender has seen on each of the receiver's links.
    pub seen: Vec<Seen>,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// A heartbeat for a receiver that may not know the sender. Any payload is its preferred rails.
    Greeting(Box<Address>),
    Heartbeat,
    /// The only kind that is not acknowledged in turn.
    Acknowledgement,
    Chunk {
        message: u64,
        length: u32,
        index: u32,
    },
}

/// Which packets of one link have arrived: both the acknowledgement and the guard against replay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub highest: u64,
    /// Bit `n` is set if packet `highest - n` has not arrived.
    missing: u128,
}

impl Seen {
    fn bit(&self, number: u64) -> Option<u128> {
        1u128.checked_shl(self.highest.checked_sub(number)?.try_into().ok()?)
    }

    pub fn has_arrived(&self, number: u64) -> bool {
        self.bit(number).is_some_and(|bit| self.missing & bit == 0)
    }

    /// False for a packet that has arrived, or is too old to tell.
    pub fn is_new(&self, number: u64) -> bool {
        number > self.highest || self.bit(number).is_some_and(|bit| self.missing & bit != 0)
    }

    pub fn record(&mut self, number: u64) {
        if number > self.highest {
            self.missing = match number - self.highest {
                step @ ..128 => !(!self.missing << step),
                _ => u128::MAX,
            };
            self.highest = number;
        }
        self.missing &= !self.bit(number).unwrap_or(0);
    }
}

/// A packet that is yet to be signed. It shares its payload with the message.
#[derive(Clone, Debug)]
pub(crate) struct Packet {
    pub header: Header,
    pub payload: Bytes,
}

/// Signs and checks packets.
#[derive(Clone)]
pub(crate) struct Key([u8; 32]);

impl Key {
    /// Derived, so that the backing's key can serve other purposes too.
    pub fn new(secret: &[u8; 32]) -> Self {
        Self(blake3::derive_key("plaitfs fabric packet 1", secret))
    }

    /// Writes the packet into `buffer`, which holds [`MAX_PACKET`] bytes, and returns its length.
    pub fn seal(&self, packet: &Packet, buffer: &mut [u8]) -> usize {
        buffer[0] = VERSION;
        let header = postcard::to_slice(&packet.header, &mut buffer[1..]);
        let start = 1 + header.expect("a header is far smaller than a packet").len();
        let end = start + packet.payload.len();
        buffer[start..end].copy_from_slice(&packet.payload);
        let tag = self.tag(&buffer[..end]);
        buffer[end..end + TAG].copy_from_slice(tag.as_bytes());
        end + TAG
    }

    pub fn tag(&self, signed: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.0, signed)
    }

    /// The header and payload of an authentic, well-formed packet.
    pub fn open<'a>(&self, bytes: &'a [u8]) -> Option<(Header, &'a [u8])> {
        let (signed, tag) = bytes.split_last_chunk::<TAG>()?;
        // `Hash` compares in constant time.
        if bytes.len() > MAX_PACKET || self.tag(signed) != *tag {
            return None;
        }
        let (header, payload) =
            postcard::take_from_bytes::<Header>(signed.strip_prefix(&[VERSION])?).ok()?;
        let fits = match header.kind {
            Kind::Chunk { message, length, index } => {
                let (length, index) = (length as usize, index as usize);
                message < u64::MAX
                    && length <= MAX_MESSAGE
                    && index < chunk_count(length)
                    && payload.len() == chunk_range(length, index).len()
            }
            Kind::Greeting(_) => true,
            _ => payload.is_empty(),
        };
        let in_range = usize::from(header.link) < MAX_RAILS
            && header.seen.len() <= MAX_RAILS
            && header.from_session != 0;
        (fits && in_range).then_some((header, payload))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::address::tests::address;

    const FIXTURE: &[u8] = include_bytes!("../tests/fixtures/packets-v1.bin");

    pub fn packet(kind: Kind, payload: &'static [u8]) -> Packet {
        let header = Header {
            from: PeerId(1 << 100),
            to: PeerId(2),
            from_session: 300,
            to_session: 4,
            link: 1,
            number: 6,
            floor: 7,
            delivered: 8,
            waiting: true,
            seen: vec![Seen { highest: 9, missing: 0b110 }],
            kind,
        };
        Packet { header, payload: Bytes::from_static(payload) }
    }

    fn sealed(packet: &Packet) -> Vec<u8> {
        let mut buffer = vec![0; MAX_PACKET];
        let length = Key::new(&[7; 32]).seal(packet, &mut buffer);
        buffer[..length].to_vec()
    }

    #[test]
    fn version_1_packets_are_still_read_and_written() {
        let packets = [
            packet(Kind::Greeting(address("h", &["10.1.0.1/24", "fd00::1/64"]).into()), b""),
            packet(Kind::Heartbeat, b""),
            packet(Kind::Acknowledgement, b""),
            packet(Kind::Chunk { message: 7, length: CHUNK as u32 + 5, index: 1 }, b"hello"),
        ];
        let mut rest = FIXTURE;
        for packet in packets {
            let written = sealed(&packet);
            let stored = rest.split_off(..written.len()).unwrap();
            assert_eq!(written, stored);
            assert_eq!(Key::new(&[7; 32]).open(stored), Some((packet.header, &*packet.payload)));
        }
    }

    #[test]
    fn a_changed_cut_or_foreign_packet_is_refused() {
        let key = Key::new(&[7; 32]);
        let good = sealed(&packet(Kind::Chunk { message: 7, length: 5, index: 0 }, b"hello"));
        assert!(key.open(&good).is_some());
        assert!(Key::new(&[8; 32]).open(&good).is_none());
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 1;
            assert!(key.open(&bad).is_none() && key.open(&good[..at]).is_none());
        }
    }

    #[test]
    fn a_signed_chunk_that_does_not_fit_its_message_is_refused() {
        for (length, index) in [(4, 0), (5, 1), (MAX_MESSAGE + 5, MAX_MESSAGE / CHUNK)] {
            let kind = Kind::Chunk { message: 7, length: length as u32, index: index as u32 };
            assert!(Key::new(&[7; 32]).open(&sealed(&packet(kind, b"hello"))).is_none());
        }
    }
}
