//! Turns the rails that a user names into addresses of this node.

use std::{fs, net::IpAddr};

use if_addrs::IfAddr;
use ipnet::IpNet;

use crate::{Error, MAX_RAILS};

/// One address of a network interface.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub ip: IpNet,
    up: bool,
}

impl Interface {
    fn is_loopback(&self) -> bool {
        self.ip.addr().is_loopback()
    }
}

/// The interfaces for `rails`, or the usable ones if there are none.
pub(crate) fn resolve(rails: &[String]) -> Result<Vec<Interface>, Error> {
    let all = list()?;
    if rails.is_empty() {
        return discover(all);
    }
    let mut chosen: Vec<Interface> = Vec::new();
    for rail in rails {
        let found = matching(rail.trim(), &all);
        if found.is_empty() {
            let known: Vec<_> =
                all.iter().map(|one| format!("{} ({})", one.name, one.ip)).collect();
            return Err(Error::UnknownRail { rail: rail.clone(), known: known.join(", ") });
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
    Ok(chosen)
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
