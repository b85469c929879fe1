//! The fuzz target for indexes.

use super::survey::Survey;
use super::walk::{Query, Span, Walk};
use crate::format::envelope::Enveloped;
use crate::format::index::Entry;

/// Reads any bytes as an index, and panics unless its spans cover the main file exactly once.
pub fn fuzz_index(bytes: &[u8]) {
    check(bytes.to_vec());
    // A fuzzer cannot guess checksums, so the bytes also serve as the bodies of sound entries.
    let (mut index, mut rest) = (Vec::new(), bytes);
    while let Ok((entry, after)) = postcard::take_from_bytes::<Entry>(rest) {
        index.extend(entry.encode());
        rest = after;
    }
    check(index);
}

fn check(index: Vec<u8>) {
    let Ok(survey) = Survey::default().extended(&index, index.len() as u64) else { return };
    for len in [0, 100, i64::MAX as u64] {
        let query = Query { offsets: 0..len, times: None };
        let walk = Walk { survey: &survey, len, settled: true, lacks_tail: false, query: &query };
        let mut next = 0;
        let reached = walk.run(&index, &mut |span: Span<'_>| {
            assert!(span.offset == next && span.len > 0, "{span:?} follows {next}");
            next += span.len;
            Ok(())
        });
        assert_eq!((reached, next), (Ok(len), len));
    }
}
