//! What the bytes of a write say of the program that made it.

/// The buffers of stdio and its like are multiples of this.
const BUFFER: u64 = 4096;

/// Whether it has no control characters but those of terminals and line printers. Any encoding will do.
pub fn is_text(bytes: &[u8]) -> bool {
    let is_binary = |byte: &u8| matches!(byte, 0..=0x06 | 0x10..=0x1a | 0x1c..=0x1f);
    // Without an exit from each chunk, this is vectorised.
    bytes.chunks(64).all(|chunk| !chunk.iter().fold(false, |any, byte| any | is_binary(byte)))
}

/// Whether a piece, with the `earlier` bytes of its call, fills whole buffers with text and ends in mid-line.
#[inline]
pub fn ends_buffer_in_line(earlier: u64, piece: &[u8]) -> bool {
    (earlier + piece.len() as u64).is_multiple_of(BUFFER)
        && !piece.ends_with(b"\n")
        && is_text(piece)
}
