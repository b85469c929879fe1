//! The entry point for fuzzing the decoder and the machine.

use std::{net::IpAddr, sync::Arc, time::Duration};

use crate::{
    Address, PeerId,
    address::{EndpointName, RailAddress},
    machine::{Action, Event, Machine, MessageId},
    wire::{CHUNK, Key, MAX_PACKET},
};

/// Feeds `bytes` to a machine as they are and correctly signed: whole, then as a series of packets
/// that each follow a length byte. Ids and sessions are small numbers, which a fuzzer can find.
pub fn fuzz_wire(bytes: &[u8]) {
    let rail = |last| RailAddress {
        ip: IpAddr::from([127, 0, 0, last]).into(),
        endpoint: EndpointName::Port(1),
    };
    let address = Address {
        provider: String::new(),
        host: String::new(),
        rails: vec![rail(1), rail(2)],
        preferred: None,
    };
    let key = Key::new(&[0; 32]);
    let mut machine = Machine::new(PeerId(0), key.clone(), address.clone(), 0);
    let (address, mut now) = (Arc::new(address), Duration::ZERO);
    for (id, length) in [(0, 3), (1, CHUNK + 1), (2, 0)] {
        let queued = machine.send(
            now,
            PeerId(1),
            &address,
            MessageId(id),
            bytes::Bytes::from(vec![0; length]),
        );
        assert_eq!(queued, Ok(()));
    }

    let mut rest = bytes;
    let series = std::iter::from_fn(|| {
        let length = usize::from(*rest.split_off_first()?);
        rest.split_off(..length.min(rest.len()))
    });
    let mut buffer = vec![0; MAX_PACKET];
    for (number, packet) in [&[][..], bytes].into_iter().chain(series).take(64).enumerate() {
        let signed = [packet, key.tag(packet).as_bytes()].concat();
        machine.handle(now, Event::Packet { rail: 0, bytes: packet });
        machine.handle(now, Event::Packet { rail: number % 2, bytes: &signed });
        // Short packets stand for pauses, from a millisecond to beyond every timeout.
        now += Duration::from_millis(if packet.len() < 20 { 1 << packet.len() } else { 0 });
        machine.handle(now, Event::Tick);
        while let Some(action) = machine.poll_action() {
            if let Action::Transmit { packet, .. } = action {
                let length = key.seal(&packet, &mut buffer);
                assert!(key.open(&buffer[..length]).is_some(), "we sent a malformed packet");
            }
        }
        assert!(machine.poll_timeout().is_none_or(|at| at > now), "the driver would spin");
    }
}
