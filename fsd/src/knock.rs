//! Finds the ranks on other hosts that have died too lately for their cards to show it.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use plaitfs_engine::backing::{Backing, Card};
use serde_json::Value;

use crate::survey::{self, Health, RankEntry};

const PATIENCE: Duration = Duration::from_millis(300);
const AT_ONCE: usize = 64;
/// Those that have gone longest without a heartbeat come first, and a dead rank soon is among them.
const MAX_KNOCKS: usize = 256;

/// Calls a rank silent if its host says that nothing listens on its rails. For reports alone, since a
/// firewall may say the same.
pub fn mark_the_silent(backing: &Backing, ranks: &mut [RankEntry]) {
    let here = survey::this_host().name;
    let mut far: Vec<_> =
        ranks.iter_mut().filter(|it| it.state == Health::Live && it.host != here).collect();
    far.sort_by_key(|entry| std::cmp::Reverse(entry.silent_seconds));
    far.truncate(MAX_KNOCKS);
    for entries in far.chunks_mut(AT_ONCE) {
        std::thread::scope(|scope| {
            for entry in entries {
                scope.spawn(move || {
                    let card = backing.read_card(entry.rank);
                    if card.is_ok_and(|card: Card<Value>| is_refused(&card.address)) {
                        entry.state = Health::Silent;
                    }
                });
            }
        });
    }
}

fn is_refused(address: &Value) -> bool {
    let socket = |rail: &Value| {
        let ip: IpAddr = rail["ip"].as_str()?.split('/').next()?.parse().ok()?;
        Some(SocketAddr::new(ip, rail["endpoint"]["port"].as_u64()?.try_into().ok()?))
    };
    // Loopback and container bridges have the same addresses on every host.
    let is_far = |socket: &SocketAddr| UdpSocket::bind((socket.ip(), 0)).is_err();
    let rails = address["rails"].as_array().filter(|_| address["provider"] == "tcp");
    let mut refused = false;
    for socket in rails.into_iter().flatten().filter_map(socket).filter(is_far) {
        match TcpStream::connect_timeout(&socket, PATIENCE) {
            Ok(_) => return false,
            Err(error) => refused |= error.kind() == ErrorKind::ConnectionRefused,
        }
    }
    refused
}
