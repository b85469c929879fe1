//! Turns the rails that a user names into addresses of this node.

use std::{fmt, fs, net::IpAddr};

use if_addrs::IfAddr;
use ipnet::IpNet;

use crate::{Error, MAX_RAILS};

/// One address of a network interface; or a libfabric domain, which has none.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub ip: IpNet,
    up: bool,
}

impl Interface {
    pub fn domain(name: String) -> Self {
        Self { name, ip: IpNet::default(), up: true }
    }

    pub fn is_domain(&self) -> bool {
        self.ip.addr().is_unspecified()
    }

    pub fn is_loopback(&self) -> bool {
        self.ip.addr().is_loopback()
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_domain() {
            f.write_str(&self.name)
        } else {
            write!(f, "{} ({})", self.name, self.ip)
        }
    }
}

/// The interfaces for `rails`, or the usable ones if there are none. Also gives the rails that match none.
pub(crate) fn resolve(rails: &[String]) -> Result<(Vec<Interface>, Vec<&str>), Error> {
    let all = list()?;
    if rails.is_empty() {
        return Ok((discover(all)?, Vec::new()));
    }
    let (mut chosen, mut others) = (Vec::<Interface>::new(), Vec::new());
    for rail in rails {
        let found = matching(rail.trim(), &all);
        if found.is_empty() {
            others.push(rail.trim());
        }
        for one in found {
            if chosen.iter().all(|other| other.ip != one.ip) {
                chosen.push(one);
            }
        }
    }
    if chosen.len() > MAX_RAILS {
        return Err(Error::TooManyRails(chosen.len()));
    }
    Ok((chosen, others))
}

/// What a user could have named.
pub(crate) fn names() -> Result<Vec<String>, Error> {
    Ok(list()?.iter().map(Interface::to_string).collect())
}

/// Names this boot of this kernel, and the caller's network namespace in it.
pub(crate) fn host_identity() -> Result<String, Error> {
    let failed = |cause| Error::system("identify this host through /proc", cause);
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(failed)?;
    let namespace = fs::read_link("/proc/thread-self/ns/net").map_err(failed)?;
    Ok(format!("{}/{}", boot.trim(), namespace.display()))
}

/// Every address that a peer could use, IPv4 first.
fn list() -> Result<Vec<Interface>, Error> {
    let found = if_addrs::get_if_addrs()
        .map_err(|cause| Error::system("list network interfaces", cause))?;
    let mut all: Vec<_> = found
        .into_iter()
        .filter(|one| one.ip().is_ipv4() || !one.is_link_local())
        .filter_map(|one| {
            let prefix = match &one.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            let up = one.is_oper_up() || one.is_loopback();
            Some(Interface { ip: IpNet::new(one.ip(), prefix).ok()?, up, name: one.name })
        })
        .collect();
    all.sort_by_key(|one| one.ip.addr().is_ipv6());
    Ok(all)
}

fn discover(all: Vec<Interface>) -> Result<Vec<Interface>, Error> {
    let mut chosen: Vec<Interface> = Vec::new();
    for one in all {
        // Link-local addresses usually lead to a management controller, not to other nodes.
        let link_local = matches!(one.ip.addr(), IpAddr::V4(ip) if ip.is_link_local());
        if one.up && !link_local && chosen.iter().all(|other| other.name != one.name) {
            chosen.push(one);
        }
    }
    chosen.sort_by_key(Interface::is_loopback);
    if chosen.len() > MAX_RAILS {
        chosen.drain(MAX_RAILS - 1..chosen.len() - 1);
    }
    if chosen.is_empty() { Err(Error::NoRails) } else { Ok(chosen) }
}

fn matching(rail: &str, all: &[Interface]) -> Vec<Interface> {
    if let Ok(ip) = rail.parse::<IpAddr>() {
        // The loopback interface answers to its whole subnet.
        let has =
            |one: &&Interface| one.ip.addr() == ip || (one.is_loopback() && one.ip.contains(&ip));
        let with_ip = |one: &Interface| {
            Some(Interface { ip: IpNet::new(ip, one.ip.prefix_len()).ok()?, ..one.clone() })
        };
        all.iter().find(has).and_then(with_ip).into_iter().collect()
    } else if let Ok(subnet) = rail.parse::<IpNet>() {
        all.iter().filter(|one| subnet.contains(&one.ip.addr())).cloned().collect()
    } else {
        all.iter().find(|one| one.name == rail).cloned().into_iter().collect()
    }
}
