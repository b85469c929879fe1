//! The checksummed wrapper around every frame and index entry.

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::VERSION;
use crate::{Error, Result};

pub const HEADER_LEN: usize = size_of::<Header>();

/// The longest body. An epoch's own limits keep real ones below a tenth of this.
pub const MAX_BODY: usize = 64 << 20;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: U16,
    features: U16,
    len: U32,
    body_crc: U32,
    header_crc: U32,
}

impl Header {
    fn expected_crc(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..HEADER_LEN - 4])
    }
}

/// A value that is stored in an envelope.
pub trait Enveloped: Serialize + DeserializeOwned {
    const MAGIC: [u8; 4];
    /// What to call it in an error.
    const NAME: &str;
    /// The feature bits that this release understands.
    const FEATURES: u16 = 0;

    /// Those of them that a reader of this value needs.
    fn features(&self) -> u16 {
        0
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; HEADER_LEN]).expect("a Vec grows");
        let (start, body) = bytes.split_at_mut(HEADER_LEN);
        let mut header = Header {
            magic: Self::MAGIC,
            version: VERSION.into(),
            features: self.features().into(),
            len: (body.len() as u32).into(),
            body_crc: crc32fast::hash(body).into(),
            header_crc: 0.into(),
        };
        header.header_crc = header.expected_crc().into();
        start.copy_from_slice(header.as_bytes());
        bytes
    }

    /// The whole length of the envelope that starts `bytes`, of which only the header is needed.
    fn encoded_len(bytes: &[u8]) -> Result<usize> {
        Ok(Seal::of::<Self>(bytes)?.len)
    }

    /// Decodes the envelope that starts `bytes`.
    fn decode(bytes: &[u8]) -> Result<Self> {
        let body = Seal::of::<Self>(bytes)?
            .body(bytes)
            .ok_or_else(|| Error::damaged(format!("the {} fails its checksum", Self::NAME)))?;
        postcard::from_bytes(body).map_err(|_| too_new(Self::NAME))
    }
}

/// What a sound header says of its body.
#[derive(Clone, Copy)]
pub(crate) struct Seal {
    /// Of the whole envelope.
    pub len: usize,
    crc: u32,
}

impl Seal {
    pub fn of<T: Enveloped>(bytes: &[u8]) -> Result<Self> {
        let header = header::<T>(bytes)?;
        Ok(Self { len: HEADER_LEN + header.len.get() as usize, crc: header.body_crc.get() })
    }

    /// The body of the envelope that starts `bytes`, unless it is damaged.
    pub fn body(self, bytes: &[u8]) -> Option<&[u8]> {
        bytes.get(HEADER_LEN..self.len).filter(|body| crc32fast::hash(body) == self.crc)
    }
}

fn header<T: Enveloped>(bytes: &[u8]) -> Result<&Header> {
    let header = Header::ref_from_prefix(bytes)
        .ok()
        .map(|(header, _)| header)
        .filter(|header| header.magic == T::MAGIC && header.header_crc == header.expected_crc())
        .filter(|header| header.len.get() as usize <= MAX_BODY)
        .ok_or_else(|| Error::damaged(format!("the {} has no valid header", T::NAME)))?;
    if header.version.get() > VERSION || header.features.get() & !T::FEATURES != 0 {
        return Err(too_new(T::NAME));
    }
    Ok(header)
}

/// Sound bytes that this release cannot read. Unlike damage, they are never repaired or replaced.
pub(crate) fn too_new(what: impl std::fmt::Display) -> Error {
    Error::new(Errno::PROTO, format!("the {what} was written by a newer plaitfs; upgrade this one"))
}
