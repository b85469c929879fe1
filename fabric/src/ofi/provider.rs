//! Chooses a provider for a rail.

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString},
    iter,
    net::IpAddr,
    ptr,
};

use plaitfs_libfabric_sys as sys;

use crate::{Error, wire::MAX_PACKET};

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

    /// The ways to send reliable datagrams from `ip` that ask no more than we can do.
    fn query(provider: Option<&str>, ip: IpAddr, port: u16) -> Self {
        let mut found = Self(ptr::null_mut());
        let texts = (provider.map(CString::new).transpose(), CString::new(ip.to_string()));
        let ((Ok(provider), Ok(node)), Ok(service)) = (texts, CString::new(port.to_string()))
        else {
            return found;
        };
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
            let service = if port == 0 { ptr::null() } else { service.as_ptr() };
            let list = &raw mut found.0;
            sys::fi_getinfo(API_VERSION, node.as_ptr(), service, sys::FI_SOURCE, hints, list);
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

/// A provider, ready to open endpoints on one local address.
pub(crate) struct Provider {
    pub(super) info: Info,
    /// Equal for providers that can talk to each other.
    pub name: String,
}

impl Provider {
    /// With `port` 0, each endpoint gets a port of its own.
    pub fn find(wanted: &str, ip: IpAddr, port: u16) -> Result<Self, Error> {
        let wanted = wanted.trim();
        let is_tcp = ["auto", TCP[0], TCP[1]].iter().any(|name| wanted.eq_ignore_ascii_case(name));
        let found = if is_tcp {
            // Only an exact match will do: on 1.17, `tcp` silently means `tcp;ofi_rxm`.
            TCP.iter().find_map(|name| Self::first(name, ip, port, |found| found == *name))
        } else {
            Self::first(wanted, ip, port, |found| found == wanted).or_else(|| {
                let layered = |found: &str| found.split(';').any(|layer| layer == wanted);
                Self::first(wanted, ip, port, layered)
            })
        };
        found.ok_or_else(|| {
            let all: BTreeSet<_> =
                Info::query(None, ip, 0).entries().map(|entry| entry.0).collect();
            let known: Vec<_> = iter::once("auto".to_owned()).chain(all).collect();
            let (provider, rail) = (wanted.to_owned(), ip.to_string());
            Error::UnusableProvider { provider, rail, known: known.join(", ") }
        })
    }

    fn first(wanted: &str, ip: IpAddr, port: u16, accept: impl Fn(&str) -> bool) -> Option<Self> {
        let list = Info::query(Some(wanted), ip, port);
        let (name, entry) = list.entries().find(|entry| accept(&entry.0))?;
        let name = if TCP.contains(&name.as_str()) { TCP[0].to_owned() } else { name };
        // SAFETY: `entry` is a reference into a live list.
        Some(Self { info: unsafe { Info::copy(entry) }, name })
    }
}
