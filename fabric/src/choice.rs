//! Chooses a rank's providers, and opens their rails.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    Error, MAX_RAILS, Options,
    interfaces::{self, Interface},
    ofi::{Provider, may_lock},
    rail::{MAX_DIALERS, Rail},
};

/// Fastest first. Omni-Path serves `verbs` too, and `opx` needs settings that the whole job shares.
const AUTO: [&str; 4] = ["cxi", "efa", "verbs", "tcp"];
/// These know nothing of IP addresses.
const BY_DOMAIN: [&str; 3] = ["cxi", "efa", "opx"];
/// What an endpoint of `verbs;ofi_rxm` locks: 39 MiB was measured. It does so only at its first
/// connection, and fails there without a word.
const LOCKED_MIB: usize = 44;

pub(crate) struct Choice {
    /// Of the provider that every rank has. Never empty.
    pub common: Vec<Rail>,
    pub preferred: Vec<Rail>,
    /// Why a provider that would have been preferred is not used, or not on every rail.
    pub fallback: Option<String>,
}

/// What the user's rails stand for.
struct Places<'a> {
    options: &'a Options,
    interfaces: Vec<Interface>,
    domains: Vec<&'a str>,
}

pub(crate) fn open(options: &Options) -> Result<Choice, Error> {
    let is_auto = options.provider.trim().eq_ignore_ascii_case("auto");
    let named = options.provider.split(',').map(str::trim);
    let providers: Vec<_> = if is_auto { AUTO.into() } else { named.collect() };
    let (last, faster) = providers.split_last().expect("a split gives at least one piece");
    let places = Places::resolve(options, &providers)?;

    let (mut preferred, mut reasons) = (Vec::new(), Vec::new());
    for provider in faster {
        let mut found = places.served_by(provider, false);
        // `verbs` can be there on loopback, by emulation, and is no faster for it.
        found.retain(|(_, place)| !(is_auto && place.is_loopback()));
        if found.is_empty() && !is_auto {
            reasons.push(format!("provider {provider:?} serves none of the rails"));
        }
        // There must be room to leave broken connections too, and some to spare.
        if let Err(error) = check_locked_memory(&found, MAX_DIALERS + 2) {
            reasons.push(error.to_string());
            continue;
        }
        for (provider, place) in found {
            match Rail::open(provider, &place, options.ports.as_ref()) {
                Ok(rail) => preferred.push(rail),
                Err(error) => reasons.push(error.to_string()),
            }
        }
        if !preferred.is_empty() {
            break;
        }
    }
    let fallback = (!reasons.is_empty()).then(|| reasons.join("; "));

    let found = places.served_by(last, true);
    let unserved = |place: &&Interface| found.iter().all(|(_, other)| other.ip != place.ip);
    let by_interface = found.iter().all(|(_, place)| !place.is_domain());
    // A provider for special hardware serves only some of a node's interfaces.
    let must_serve = by_interface && (found.is_empty() || !options.rails.is_empty());
    if let Some(place) = places.interfaces.iter().find(unserved).filter(|_| must_serve) {
        return Err(Provider::refusal(last, place));
    }
    check_locked_memory(&found, 1)?;
    let open = |(provider, place)| Rail::open(provider, &place, options.ports.as_ref());
    let mut common = found.into_iter().map(open).collect::<Result<Vec<_>, _>>()?;
    if common.is_empty() {
        common = std::mem::take(&mut preferred);
    }
    match fallback {
        Some(cause) if common.is_empty() => Err(Error::system("open any rail", cause)),
        _ if common.is_empty() => Err(Error::NoRails),
        fallback => Ok(Choice { common, preferred, fallback }),
    }
}

impl<'a> Places<'a> {
    fn resolve(options: &'a Options, providers: &[&str]) -> Result<Self, Error> {
        let (interfaces, others) = interfaces::resolve(&options.rails)?;
        if !others.is_empty() {
            let domains: Vec<_> = providers.iter().flat_map(|it| Provider::domains(it)).collect();
            if let Some(rail) = others.iter().find(|rail| domains.iter().all(|it| it != *rail)) {
                let known = [interfaces::names()?, domains].concat().join(", ");
                return Err(Error::UnknownRail { rail: (*rail).into(), known });
            }
        }
        Ok(Self { options, interfaces, domains: others })
    }

    /// A provider without IP addresses takes all its domains, unless the user has chosen rails
    /// and it can be done without.
    fn served_by(&self, provider: &str, is_needed: bool) -> Vec<(Provider, Interface)> {
        let by_domain = BY_DOMAIN.contains(&provider);
        let mut domains = Vec::new();
        if by_domain || !self.domains.is_empty() {
            domains = Provider::domains(provider);
            if !(self.domains.is_empty() && (is_needed || self.options.rails.is_empty())) {
                domains.retain(|domain| self.domains.contains(&domain.as_str()));
            }
        }
        let places = match by_domain || !domains.is_empty() {
            true => domains.into_iter().take(MAX_RAILS).map(Interface::domain).collect(),
            false => self.interfaces.clone(),
        };
        let serve = |place| Some((Provider::find(provider, &place, 0)?, place));
        places.into_iter().filter_map(serve).collect()
    }
}

/// Requires room for so many endpoints on each rail.
fn check_locked_memory(rails: &[(Provider, Interface)], endpoints: usize) -> Result<(), Error> {
    let Some((provider, _)) = rails.first().filter(|rail| rail.0.name.starts_with("verbs")) else {
        return Ok(());
    };
    let (limit, needed) = (getrlimit(Resource::Memlock), rails.len() * endpoints * LOCKED_MIB);
    // If this fails, so does the trial.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: limit.maximum, ..limit });
    if may_lock(needed << 20) {
        return Ok(());
    }
    let (provider, allowed) = (provider.name.clone(), limit.maximum.unwrap_or(u64::MAX) >> 10);
    Err(Error::LockedMemory { provider, needed: needed << 10, allowed })
}
