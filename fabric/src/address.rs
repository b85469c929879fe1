//! Where a peer is, and which of its rails to pair with which of ours.

use std::{
    cmp::Reverse,
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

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
    /// Its rails are numbered after the others.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "in_cards_only")]
    pub(crate) preferred: Option<Preferred>,
}

/// The rails of a faster provider, which a peer may lack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Preferred {
    pub provider: String,
    pub rails: Vec<RailAddress>,
}

/// A greeting's header has no room for more fields, so there the preferred rails are the payload.
mod in_cards_only {
    use super::*;

    pub fn serialize<S: Serializer>(it: &Option<Preferred>, to: S) -> Result<S::Ok, S::Error> {
        if to.is_human_readable() { it.serialize(to) } else { to.serialize_unit() }
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Preferred>, D::Error> {
        if from.is_human_readable() { Option::deserialize(from) } else { Ok(None) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RailAddress {
    /// The rail's own address, with the prefix length of its subnet. A domain has `0.0.0.0/0`.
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
    /// Each provider with its rails, and the number of the first of them.
    fn providers(&self) -> impl DoubleEndedIterator<Item = (&str, &[RailAddress], usize)> {
        let preferred =
            self.preferred.iter().map(|it| (&*it.provider, &*it.rails, self.rails.len()));
        [(&*self.provider, &*self.rails, 0)].into_iter().chain(preferred)
    }

    /// Every rail in the order of their numbers, with its provider.
    pub(crate) fn all_rails(&self) -> impl Iterator<Item = (&str, &RailAddress)> {
        self.providers().flat_map(|(name, rails, _)| rails.iter().map(move |rail| (name, rail)))
    }

    /// Whether it has any provider but TCP. A rank that has none may not know of preferred rails.
    pub(crate) fn goes_beyond_tcp(&self) -> bool {
        self.providers().any(|(name, ..)| name != "tcp")
    }

    /// Pairs our rails with the peer's of the same provider, as (ours, theirs). Never empty.
    pub(crate) fn pair(&self, peer: PeerId, other: &Address) -> Result<Vec<(usize, usize)>, Error> {
        let (mut lists, same_host) = (Vec::new(), self.host == other.host);
        for (provider, ours, our_first) in self.providers().rev() {
            for (_, theirs, their_first) in other.providers().filter(|it| it.0 == provider) {
                let pairs = Self::pair_rails(ours, theirs, same_host).into_iter();
                lists.push(pairs.map(move |pair| (our_first + pair.0, their_first + pair.1)));
            }
        }
        if lists.is_empty() {
            let (theirs, ours) = (other.provider.clone(), self.provider.clone());
            return Err(Error::OtherProvider { peer, theirs, ours });
        }
        // The providers take turns, so that the limit leaves some pairs of each.
        let mut pairs = Vec::new();
        (0..MAX_RAILS).for_each(|_| pairs.extend(lists.iter_mut().filter_map(Iterator::next)));
        if pairs.is_empty() {
            return Err(Error::NoCommonRail { peer, address: other.to_string() });
        }
        pairs.truncate(MAX_RAILS);
        pairs.sort_unstable();
        Ok(pairs)
    }

    /// The best pairs come first.
    fn pair_rails(
        own: &[RailAddress],
        far: &[RailAddress],
        same_host: bool,
    ) -> Vec<(usize, usize)> {
        let ips = |&(ours, theirs): &(usize, usize)| (own[ours].ip, far[theirs].ip);
        let mut candidates: Vec<_> = (0..own.len())
            .flat_map(|ours| (0..far.len().min(MAX_RAILS)).map(move |theirs| (ours, theirs)))
            .filter(|pair| Self::may_reach(own, ips(pair), same_host))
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
        pairs
    }

    fn may_reach(own: &[RailAddress], (ours, theirs): (IpNet, IpNet), same_host: bool) -> bool {
        let (ours, theirs) = (ours.addr(), theirs.addr());
        // Container bridges give every host the same private address, which leads back to us.
        let is_also_ours =
            !theirs.is_unspecified() && own.iter().any(|rail| rail.ip.addr() == theirs);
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
            EndpointName::Opaque(name) if self.ip.addr().is_unspecified() => {
                name.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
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
        let rails = ips.iter().map(rail).collect();
        Address { provider: "tcp".into(), host: host.into(), rails, preferred: None }
    }

    fn preferring(provider: &str, ips: &[&str], common: Address) -> Address {
        let preferred = Preferred { provider: provider.into(), rails: address("", ips).rails };
        Address { preferred: Some(preferred), ..common }
    }

    #[test]
    fn rails_pair_within_each_provider_that_both_ranks_have() {
        let (here, far) = (["10.1.0.1/24", "10.2.0.1/24"], ["10.1.0.2/24", "10.2.0.2/24"]);
        let ours = preferring("verbs", &here[1..], address("here", &here));
        let with = |theirs| ours.pair(PeerId(1), &theirs).unwrap();
        let tcp = || address("far", &far);
        assert_eq!(with(preferring("verbs", &far, tcp())), [(0, 0), (1, 1), (2, 3)]);
        assert_eq!(with(preferring("efa", &far, tcp())), [(0, 0), (1, 1)]);
        assert_eq!(with(tcp()), [(0, 0), (1, 1)]);
        assert_eq!(with(Address { provider: "verbs".into(), ..tcp() }), [(2, 1)]);
    }

    #[test]
    fn domains_pair_in_order_and_leave_a_pair_to_tcp() {
        let domains = ["0.0.0.0/0"; MAX_RAILS];
        let [ours, theirs] = [("here", "10.1.0.1/24"), ("far", "10.1.0.2/24")]
            .map(|(host, ip)| preferring("cxi", &domains, address(host, &[ip])));
        let wanted: Vec<_> = (0..MAX_RAILS).map(|rail| (rail, rail)).collect();
        assert_eq!(ours.pair(PeerId(1), &theirs).unwrap(), wanted);
    }

    #[test]
    fn preferred_rails_add_a_field_to_a_card_and_nothing_to_a_header() {
        let common = address("h", &["10.1.0.1/24"]);
        let both = preferring("verbs", &["10.1.0.1/24"], common.clone());
        let rails = r#""rails":[{"ip":"10.1.0.1/24","endpoint":{"port":7000}}]"#;
        let json = format!(
            r#"{{"provider":"tcp","host":"h",{rails},"preferred":{{"provider":"verbs",{rails}}}}}"#
        );
        assert_eq!(serde_json::to_string(&both).unwrap(), json);
        assert_eq!(serde_json::from_str::<Address>(&json).unwrap(), both);
        assert_eq!(postcard::to_stdvec(&both).unwrap(), postcard::to_stdvec(&common).unwrap());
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
