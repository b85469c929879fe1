//! What arrives from the network: packets, and the protocol's messages inside them.

#![no_main]

use plaitfs_engine::protocol::Message;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    plaitfs_fabric::fuzz_wire(bytes);
    if let Ok(message) = postcard::from_bytes::<Message>(bytes) {
        let encoded = postcard::to_stdvec(&message).unwrap();
        let again: Message = postcard::from_bytes(&encoded).unwrap();
        assert_eq!(postcard::to_stdvec(&again).unwrap(), encoded);
    }
});
