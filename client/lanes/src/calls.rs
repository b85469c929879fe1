//! The shape of the `ioctl` that carries the calls of `plaitfs-client`, which the preloaded library makes too.

/// The buffer is JSON padded to this length, and then room for so many bytes of records.
pub const JSON_LEN: usize = 4096;
pub const BYTES_LEN: usize = 12_000;
/// `_IOWR('P', 0xa1, buffer)`.
pub const IOCTL: u32 = 3 << 30 | ((JSON_LEN + BYTES_LEN) as u32) << 16 | (b'P' as u32) << 8 | 0xa1;
