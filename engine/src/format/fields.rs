//! Postcard's encoding of the few kinds of field that a batch has. An index has several for each record,
//! and going through serde takes over twice as long.

/// The part of a body that is still to be read. Each method gives None for a malformed field.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*array)
    }

    #[inline(always)]
    pub fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 && (shift < 63 || byte < 2) {
                return number.try_into().ok();
            }
        }
        None
    }

    #[inline(always)]
    pub fn signed(&mut self) -> Option<i64> {
        let zigzag: u64 = self.number()?;
        Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// A `bool`, or whether an `Option` has a value.
    #[inline(always)]
    pub fn flag(&mut self) -> Option<bool> {
        self.array().filter(|[byte]| *byte < 2).map(|[byte]| byte == 1)
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let len: usize = self.number()?;
        self.0.split_off(..len)
    }
}

#[inline(always)]
pub(crate) fn put_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_written_and_read_as_by_postcard() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let (number, mut bytes) = (rng.u64(..) >> rng.u32(0..64), Vec::new());
            put_number(&mut bytes, number);
            assert_eq!(bytes, postcard::to_stdvec(&number).unwrap());
            *bytes.last_mut().unwrap() ^= rng.u8(..) * u8::from(rng.bool());
            assert_eq!(Fields(&bytes).number::<u64>(), postcard::from_bytes(&bytes).ok());
            assert_eq!(Fields(&bytes).signed(), postcard::from_bytes(&bytes).ok());
        }
    }
}
