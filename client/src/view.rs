//! A strided view of a file.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Blocks that are no further apart than this are read together, gaps and all, in windows of `WINDOW`.
const SMALL_GAP: u64 = 64 << 10;
const WINDOW: u64 = 1 << 20;

/// Shows `block` bytes out of every `stride`, from `displacement` on, as if they were the whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "[u64; 3]", into = "[u64; 3]")]
pub struct View {
    displacement: u64,
    block: u64,
    stride: u64,
}

impl TryFrom<[u64; 3]> for View {
    type Error = Error;

    fn try_from([displacement, block, stride]: [u64; 3]) -> Result<Self> {
        Self::new(displacement, block, stride)
    }
}

impl From<View> for [u64; 3] {
    fn from(View { displacement, block, stride }: View) -> Self {
        [displacement, block, stride]
    }
}

impl View {
    /// `stride` is from the start of one block to the start of the next.
    pub fn new(displacement: u64, block: u64, stride: u64) -> Result<Self> {
        if block == 0 || stride < block {
            return Err(Error::Invalid(format!(
                "a view's block must be from 1 byte to its stride of {stride}, not {block}"
            )));
        }
        Ok(Self { displacement, block, stride })
    }

    /// How many bytes the view shows of a file of this length.
    pub fn len_in(&self, file_len: u64) -> u64 {
        let rest = file_len.saturating_sub(self.displacement);
        rest / self.stride * self.block + (rest % self.stride).min(self.block)
    }

    fn in_file(&self, offset: u64) -> u64 {
        let start = (offset / self.block).saturating_mul(self.stride);
        start.saturating_add(offset % self.block).saturating_add(self.displacement)
    }

    /// `read` is like this, but for the file: it comes up short only at the end.
    pub(crate) fn read(
        &self,
        buffer: &mut [u8],
        offset: u64,
        read: impl Fn(&mut [u8], u64) -> Result<usize>,
    ) -> Result<usize> {
        let (mut filled, mut window) = (0, Vec::new());
        while filled < buffer.len() {
            let (at, left) = (offset.saturating_add(filled as u64), (buffer.len() - filled) as u64);
            let (start, gap) = (self.in_file(at), self.stride - self.block);
            let run = if gap == 0 { left } else { left.min(self.block - at % self.block) };
            let (wanted, found);
            if run == left || run >= WINDOW || gap > SMALL_GAP {
                wanted = run as usize;
                found = read(&mut buffer[filled..][..wanted], start)?;
                filled += found;
            } else {
                wanted =
                    (self.in_file(at.saturating_add(left - 1)) - start + 1).min(WINDOW) as usize;
                window.resize(wanted, 0);
                found = read(&mut window, start)?;
                let (mut rest, mut run) = (&window[..found], run as usize);
                while !rest.is_empty() {
                    let piece = &rest[..run.min(rest.len())];
                    buffer[filled..][..piece.len()].copy_from_slice(piece);
                    filled += piece.len();
                    rest = rest.get(run + gap as usize..).unwrap_or_default();
                    run = self.block.min(WINDOW) as usize;
                }
            }
            if found < wanted {
                break;
            }
        }
        Ok(filled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_shows_exactly_its_blocks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let file: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(3 << 20).collect();
        let read = |buffer: &mut [u8], at: u64| {
            Ok(std::io::Read::read(&mut file.get(at as usize..).unwrap_or_default(), buffer)?)
        };
        for _ in 0..300 {
            let mut size = || rng.usize(..4 << 20) >> rng.u32(0..23);
            let (displacement, block, gap, offset, len) =
                (size(), size() + 1, size(), size(), size());
            let view = View::new(displacement as u64, block as u64, (block + gap) as u64).unwrap();
            let mut shown = Vec::new();
            for stride in file.get(displacement..).unwrap_or_default().chunks(block + gap) {
                shown.extend_from_slice(&stride[..block.min(stride.len())]);
            }
            assert_eq!(view.len_in(file.len() as u64), shown.len() as u64);
            let mut buffer = vec![0; len];
            let found = view.read(&mut buffer, offset as u64, read).unwrap();
            let expected = &shown[offset.min(shown.len())..(offset + len).min(shown.len())];
            assert!(buffer[..found] == *expected, "{view:?} at {offset}+{len}");
        }
    }

    #[test]
    fn blocks_may_be_neither_empty_nor_overlapping() {
        assert!(View::new(0, 0, 4).is_err() && View::new(0, 5, 4).is_err());
    }
}
