//! Where a peer is, and which of its rails to pair with which of ours.

use std::{
    cmp::Reverse,
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Error, MAX_RAILS};

/// Names one incarnation of a rank: random, and new at each start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerId(pub u128);

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// How to reach a rank. It stays the same for as long as the rank's fabric is open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub(crate) provider: String,
    /// Equal for two ranks exactly when they share a loopback interface.
    pub(crate) host: String,
    pub(crate) rails: Vec<RailAddress>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RailAddress {
    /// The rail's own address, with the prefix length of its subnet.
    pub ip: IpNet,
    pub endpoint: EndpointName,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum EndpointName {
    Port(u16),
    /// From a provider that does not use socket addresses.
    Opaque(Vec<u8>),
}

impl Address {
    /// Pairs our rails with the peer's, as (ours, theirs). Never empty.
    pub(crate) fn pair(&self, peer: PeerId, other: &Address) -> Result<Vec<(usize, usize)>, Error> {
        if self.provider != other.provider {
            let (theirs, ours) = (other.provider.clone(), self.provider.clone());
            return Err(Error::OtherProvider { peer, theirs, ours });
        }
        let ips = |&(ours, theirs): &(usize, usize)| (self.rails[ours].ip, other.rails[theirs].ip);
        let mut candidates: Vec<_> = (0..self.rails.len())
            .flat_map(|ours| {
                (0..other.rails.len().min(MAX_RAILS)).map(move |theirs| (ours, theirs))
            })
            .filter(|pair| self.may_reach(ips(pair), self.host == other.host))
            .collect();
        let on_loopback = |pair: &_| {
            let (ours, theirs) = ips(pair);
            ours.addr().is_loopback() && theirs.addr().is_loopback()
        };
        if candidates.iter().any(on_loopback) {
            candidates.retain(on_loopback);
        }
        candidates.sort_by_key(|pair| Reverse(common_prefix(ips(pair))));
        let (near, routed): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|pair| {
            let (ours, theirs) = ips(pair);
            ours.contains(&theirs.addr())
        });

        // A rail is used twice only to give a rail on the other side a partner. Across subnets,
        // even that is done only for want of anything better.
        let mut pairs: Vec<(usize, usize)> = Vec::new();
        let rounds = [(&near, false), (&near, true), (&routed, false), (&routed, near.is_empty())];
        for (candidates, share) in rounds {
            for &(ours, theirs) in candidates {
                let ours_free = pairs.iter().all(|pair| pair.0 != ours);
                let theirs_free = pairs.iter().all(|pair| pair.1 != theirs);
                if (ours_free && theirs_free) || (share && (ours_free || theirs_free)) {
                    pairs.push((ours, theirs));
                }
            }
        }
        if pairs.is_empty() {
            return Err(Error::NoCommonRail { peer, address: other.to_string() });
        }
        pairs.truncate(MAX_RAILS);
        pairs.sort_unstable();
        Ok(pairs)
    }

    fn may_reach(&self, (ours, theirs): (IpNet, IpNet), same_host: bool) -> bool {
        let (ours, theirs) = (ours.addr(), theirs.addr());
        // Container bridges give every host the same private address, which leads back to us.
        let is_also_ours = self.rails.iter().any(|rail| rail.ip.addr() == theirs);
        ours.is_ipv4() == theirs.is_ipv4()
            && (same_host || !(ours.is_loopback() || theirs.is_loopback() || is_also_ours))
    }
}

fn common_prefix((ours, theirs): (IpNet, IpNet)) -> u32 {
    let bits = |ip: IpNet| match ip.addr() {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    };
    (bits(ours) ^ bits(theirs)).leading_zeros()
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rails: Vec<_> = self.rails.iter().map(RailAddress::to_string).collect();
        write!(f, "{}://{}", self.provider.escape_debug(), rails.join(","))
    }
}

impl fmt::Display for RailAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.endpoint {
            EndpointName::Port(port) => SocketAddr::new(self.ip.addr(), *port).fmt(f),
            EndpointName::Opaque(name) => write!(f, "{}/{}", self.ip.addr(), name.escape_ascii()),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn address(host: &str, ips: &[&str]) -> Address {
        let rail =
            |ip: &&str| RailAddress { ip: ip.parse().unwrap(), endpoint: EndpointName::Port(7000) };
        Address { provider: "tcp".into(), host: host.into(), rails: ips.iter().map(rail).collect() }
    }

    fn pairs(ours: &[&str], host: &str, theirs: &[&str]) -> Vec<(usize, usize)> {
        address("here", ours).pair(PeerId(1), &address(host, theirs)).unwrap_or_default()
    }

    #[test]
    fn rails_pair_by_subnet_whatever_their_order_and_number() {
        let ours = ["10.1.0.1/24", "10.2.0.1/24"];
        assert_eq!(pairs(&ours, "far", &["10.2.0.2/24", "10.1.0.2/24"]), [(0, 1), (1, 0)]);
        assert_eq!(pairs(&ours, "far", &["10.2.0.2/24"]), [(1, 0)]);
        assert_eq!(pairs(&ours, "far", &["10.2.0.2/24", "10.2.0.3/24"]), [(1, 0), (1, 1)]);
        assert_eq!(pairs(&ours, "far", &["10.2.9.2/24", "10.1.9.2/24"]), [(0, 1), (1, 0)]);
        assert_eq!(pairs(&ours, "far", &["fd00::2/64"]), []);
    }

    #[test]
    fn loopback_is_used_on_the_same_host_and_only_there() {
        let both = ["127.0.0.1/8", "127.0.0.2/8"];
        assert_eq!(pairs(&both, "here", &["127.0.0.2/8", "127.0.0.1/8"]), [(0, 1), (1, 0)]);
        assert_eq!(pairs(&both, "far", &both), []);
        let ours = ["10.1.0.1/24", "127.0.0.1/8"];
        assert_eq!(pairs(&ours, "here", &ours), [(1, 1)]);
        assert_eq!(pairs(&ours, "far", &["10.1.0.2/24", "127.0.0.1/8"]), [(0, 0)]);
    }

    #[test]
    fn an_address_that_both_hosts_have_is_not_used() {
        let theirs = ["172.17.0.1/16", "10.1.0.2/24"];
        assert_eq!(pairs(&["10.1.0.1/24"], "far", &theirs), [(0, 1)]);
        assert!(pairs(&["172.17.0.1/16", "10.1.0.1/24"], "far", &theirs).iter().all(|p| p.1 == 1));
    }

    #[test]
    fn version_1_json_is_still_read_and_written() {
        let json = r#"{"provider":"tcp","host":"h","rails":[{"ip":"10.1.0.1/24","endpoint":{"port":7000}}]}"#;
        let address = address("h", &["10.1.0.1/24"]);
        assert_eq!(serde_json::to_string(&address).unwrap(), json);
        assert_eq!(serde_json::from_str::<Address>(json).unwrap(), address);
        assert_eq!(address.to_string(), "tcp://10.1.0.1:7000");
    }
}
