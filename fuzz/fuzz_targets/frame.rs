//! Frames, and the names in a state directory: what decodes must survive a round trip.

#![no_main]

use plaitfs_engine::format::VERSION;
use plaitfs_engine::format::envelope::Enveloped;
use plaitfs_engine::format::frame::Frame;
use plaitfs_engine::format::listing::Item;

/// A fuzzer cannot guess checksums, so the bytes also serve as the body of a sound envelope.
fn enveloped(body: &[u8]) -> Vec<u8> {
    let mut bytes = [&Frame::MAGIC[..], &VERSION.to_le_bytes(), &[0, 0]].concat();
    bytes.extend((body.len() as u32).to_le_bytes());
    bytes.extend(crc32fast::hash(body).to_le_bytes());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes.extend(body);
    bytes
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Frame::decode(bytes);
    let sound = enveloped(bytes);
    assert_eq!(Frame::encoded_len(&sound), Ok(sound.len()));
    if let Ok(frame) = Frame::decode(&sound) {
        assert_eq!(Frame::decode(&frame.encode()), Ok(frame));
    }
    let text = String::from_utf8_lossy(bytes);
    for kind in ["", "head.", "pin.", "swap.", "old.", "alias."] {
        if let Some(item) = Item::parse(&format!("{kind}{text}")) {
            assert_eq!(Item::parse(&item.to_string()), Some(item));
        }
    }
});
