//! Chooses a provider for a rail.

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString},
    iter,
    net::IpAddr,
    ptr,
};

use plaitfs_libfabric_sys as sys;

use crate::{Error, interfaces::Interface, wire::MAX_PACKET};

const API_VERSION: u32 = 1 << 16 | 17;

/// The native TCP provider is `net` in libfabric 1.17 and `tcp` later. They interoperate.
pub(super) const TCP: [&str; 2] = ["tcp", "net"];

/// An owned list of `fi_info`, perhaps empty.
pub(super) struct Info(pub *mut sys::fi_info);

// SAFETY: the list is plain memory that only its owner refers to.
unsafe impl Send for Info {}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list came from libfabric, which accepts null too.
        unsafe { sys::fi_freeinfo(self.0) };
    }
}

impl Info {
    /// # Safety
    /// `entry` is a valid `fi_info`, or null for a blank one.
    pub unsafe fn copy(entry: *const sys::fi_info) -> Self {
        // SAFETY: the caller's promise.
        let copy = unsafe { sys::fi_dupinfo(entry) };
        assert!(!copy.is_null(), "out of memory");
        Self(copy)
    }

    /// The ways to send reliable datagrams that ask no more than we can do: from an address, or from
    /// anywhere.
    fn query(provider: Option<&str>, from: Option<(IpAddr, u16)>) -> Self {
        let mut found = Self(ptr::null_mut());
        let Ok(provider) = provider.map(CString::new).transpose() else { return found };
        let node = from.and_then(|(ip, _)| CString::new(ip.to_string()).ok());
        let port = from.map(|(_, port)| port).filter(|port| *port != 0);
        let service = port.and_then(|port| CString::new(port.to_string()).ok());
        let [node, service] =
            [&node, &service].map(|text| text.as_deref().map_or(ptr::null(), CStr::as_ptr));
        // SAFETY: a blank `fi_info` has all its attribute structures, and frees the name that we
        // put in it. `fi_getinfo` leaves the list null if it fails.
        unsafe {
            let owner = Self::copy(ptr::null());
            let hints = &mut *owner.0;
            hints.caps = sys::FI_MSG.into();
            hints.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*hints.ep_attr).type_ = sys::FI_EP_RDM;
            (*hints.domain_attr).threading = sys::FI_THREAD_DOMAIN;
            (*hints.domain_attr).mr_mode = (sys::FI_MR_LOCAL
                | sys::FI_MR_ALLOCATED
                | sys::FI_MR_VIRT_ADDR
                | sys::FI_MR_PROV_KEY
                | sys::FI_MR_ENDPOINT) as i32;
            if let Some(provider) = provider {
                (*hints.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
            let flags = if from.is_some() { sys::FI_SOURCE } else { 0 };
            sys::fi_getinfo(API_VERSION, node, service, flags, hints, &raw mut found.0);
        }
        found
    }

    /// Each entry that can carry a whole packet, with its provider's name.
    fn entries(&self) -> impl Iterator<Item = (String, &sys::fi_info)> {
        // SAFETY: the list lives as long as `self`, and libfabric fills in every entry's attributes.
        unsafe {
            iter::successors(self.0.as_ref(), |entry| entry.next.as_ref())
                .filter(|entry| (*entry.ep_attr).max_msg_size >= MAX_PACKET)
                .map(|entry| (CStr::from_ptr((*entry.fabric_attr).prov_name), entry))
                .map(|(name, entry)| (name.to_string_lossy().into_owned(), entry))
        }
    }
}

fn has_ports(entry: &sys::fi_info) -> bool {
    [sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6].contains(&entry.addr_format)
}

/// None for a provider whose endpoints are told apart by IP addresses.
fn domain_of(entry: &sys::fi_info) -> Option<String> {
    // SAFETY: libfabric fills in every entry's attributes, and a name is terminated.
    unsafe {
        let name =
            Some((*entry.domain_attr).name).filter(|name| !name.is_null() && !has_ports(entry))?;
        Some(CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

fn is_tcp(wanted: &str) -> bool {
    ["auto", TCP[0], TCP[1]].iter().any(|name| wanted.eq_ignore_ascii_case(name))
}

fn has_layer(found: &str, wanted: &str) -> bool {
    found == wanted || found.split(';').any(|layer| layer == wanted)
}

fn source(place: &Interface, port: u16) -> Option<(IpAddr, u16)> {
    (!place.is_domain()).then(|| (place.ip.addr(), port))
}

/// A provider, ready to open endpoints on one local address or domain.
pub(crate) struct Provider {
    pub(super) info: Info,
    /// Equal for providers that can talk to each other.
    pub name: String,
}

impl Provider {
    /// With `port` 0, each endpoint gets a port of its own.
    pub fn find(wanted: &str, place: &Interface, port: u16) -> Option<Self> {
        if is_tcp(wanted) {
            // Only an exact match will do: on 1.17, `tcp` silently means `tcp;ofi_rxm`.
            return TCP.iter().find_map(|name| Self::first(name, place, port, |it| it == *name));
        }
        Self::first(wanted, place, port, |found| found == wanted)
            .or_else(|| Self::first(wanted, place, port, |found| has_layer(found, wanted)))
    }

    /// The error for a provider that was not found.
    pub fn refusal(wanted: &str, place: &Interface) -> Error {
        let list = Info::query(None, source(place, 0));
        let all: BTreeSet<_> = list.entries().map(|entry| entry.0).collect();
        let known: Vec<_> = iter::once("auto".to_owned()).chain(all).collect();
        let (provider, rail) = (wanted.to_owned(), place.ip.addr().to_string());
        Error::UnusableProvider { provider, rail, known: known.join(", ") }
    }

    /// The devices of a provider that has addresses of its own kind, in order of name.
    pub fn domains(wanted: &str) -> Vec<String> {
        let list = Info::query(Some(wanted), None);
        let entries = list.entries().filter(|entry| has_layer(&entry.0, wanted));
        let names: BTreeSet<_> = entries.filter_map(|entry| domain_of(entry.1)).collect();
        names.into_iter().collect()
    }

    pub fn has_ports(&self) -> bool {
        // SAFETY: the list has one entry.
        has_ports(unsafe { &*self.info.0 })
    }

    fn first(
        wanted: &str,
        place: &Interface,
        port: u16,
        accept: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let list = Info::query(Some(wanted), source(place, port));
        let is_there = |entry| !place.is_domain() || domain_of(entry).as_ref() == Some(&place.name);
        let (name, entry) = list.entries().find(|entry| accept(&entry.0) && is_there(entry.1))?;
        let name = if TCP.contains(&name.as_str()) { TCP[0].to_owned() } else { name };
        // SAFETY: `entry` is a reference into a live list.
        Some(Self { info: unsafe { Info::copy(entry) }, name })
    }
}
