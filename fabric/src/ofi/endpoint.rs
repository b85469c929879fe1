//! One endpoint with its own fabric, domain, address vector and completion queue, so that closing
//! it ends every operation on its buffers and disturbs no other endpoint.

use std::{
    collections::HashMap, ffi::c_void, net::IpAddr, os::fd::BorrowedFd, ptr::null_mut, slice,
};

use plaitfs_libfabric_sys as sys;

use super::{
    Object, Provider,
    buffers::{Buffers, SLOTS_PER_BLOCK},
    check,
    provider::Info,
    queue::Queue,
};
use crate::{
    Error,
    address::{EndpointName, RailAddress},
    wire::MAX_PACKET,
};

/// Receives kept posted. A peer that is stopped in the middle of a packet holds one.
const RECEIVES: usize = 2 * SLOTS_PER_BLOCK;
/// The most buffers that sends to one destination can hold.
const MAX_SENDS: usize = 96;
const BATCH: usize = 16;
const MAX_NAME: usize = 256;

/// An entry of the endpoint's address vector.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Destination(sys::fi_addr_t);

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Idle,
    Receiving,
    Sending(Destination),
}

pub(crate) struct Endpoint {
    // Fields drop in this order, which is the one that libfabric needs.
    endpoint: Object<sys::fid_ep>,
    buffers: Buffers,
    queue: Queue,
    vector: Object<sys::fid_av>,
    domain: Object<sys::fid_domain>,
    fabric: Object<sys::fid_fabric>,
    _info: Info,
    mr_mode: u32,
    uses_ports: bool,
    /// Slots below this are for receiving.
    receives: usize,
    slots: Vec<Use>,
    unposted: Vec<usize>,
    free: Vec<usize>,
    sends: HashMap<Destination, usize>,
    /// Nothing can have happened here unless the descriptor says so.
    armed: bool,
}

impl Endpoint {
    /// Opens an endpoint. One that does not `listen` can only send.
    pub fn open(provider: &Provider, listen: bool) -> Result<Self, Error> {
        // SAFETY: each call gets objects that are open and attributes that outlive it. On failure
        // the locals drop in reverse order, dependents first.
        let mut this = unsafe {
            let owner = Info::copy(provider.info.0);
            let info = owner.0;
            let fabric = Object::open("fi_fabric", |out| {
                sys::fi_fabric((*info).fabric_attr, out, null_mut())
            })?;
            let domain =
                Object::open("fi_domain", |out| sys::fi_domain(fabric.0, info, out, null_mut()))?;
            // Either kind will do, and `opx` can be built for one alone.
            let is_map = (*(*info).domain_attr).av_type == sys::FI_AV_MAP;
            let type_ = if is_map { sys::FI_AV_MAP } else { sys::FI_AV_TABLE };
            let mut table = sys::fi_av_attr { type_, ..Default::default() };
            let vector = Object::open("fi_av_open", |out| {
                sys::fi_av_open(domain.0, &mut table, out, null_mut())
            })?;
            let queue = Queue::open(&provider.name, &fabric, &domain)?;
            let endpoint = Object::open("fi_endpoint", |out| {
                sys::fi_endpoint(domain.0, info, out, null_mut())
            })?;
            check("fi_ep_bind", sys::fi_ep_bind(endpoint.0, vector.fid(), 0))?;
            let both = (sys::FI_SEND | sys::FI_RECV).into();
            check("fi_ep_bind", sys::fi_ep_bind(endpoint.0, queue.fid(), both))?;
            check("fi_enable", sys::fi_enable(endpoint.0))?;
            Self {
                endpoint,
                buffers: Buffers::default(),
                queue,
                vector,
                domain,
                fabric,
                mr_mode: (*(*info).domain_attr).mr_mode as u32,
                uses_ports: provider.has_ports(),
                _info: owner,
                receives: if listen { RECEIVES } else { 0 },
                slots: Vec::new(),
                unposted: Vec::new(),
                free: Vec::new(),
                sends: HashMap::new(),
                armed: false,
            }
        };
        while this.slots.len() <= this.receives {
            this.grow()?;
        }
        this.post_receives();
        Ok(this)
    }

    pub fn name(&self) -> Result<EndpointName, Error> {
        let (mut name, mut length) = ([0u8; MAX_NAME], MAX_NAME);
        // SAFETY: `length` says how much room there is.
        let status =
            unsafe { sys::fi_getname(self.endpoint.fid(), name.as_mut_ptr().cast(), &mut length) };
        check("fi_getname", status)?;
        Ok(if self.uses_ports {
            EndpointName::Port(u16::from_be_bytes([name[2], name[3]]))
        } else {
            EndpointName::Opaque(name[..length].to_vec())
        })
    }

    pub fn insert(&mut self, address: &RailAddress) -> Option<Destination> {
        let mut name = match (&address.endpoint, address.ip.addr()) {
            (EndpointName::Port(port), IpAddr::V4(ip)) => {
                [&(libc::AF_INET as u16).to_ne_bytes()[..], &port.to_be_bytes(), &ip.octets()]
                    .concat()
            }
            (EndpointName::Port(port), IpAddr::V6(ip)) => {
                let family = (libc::AF_INET6 as u16).to_ne_bytes();
                [&family[..], &port.to_be_bytes(), &[0; 4], &ip.octets()].concat()
            }
            (EndpointName::Opaque(name), _) => name[..name.len().min(MAX_NAME)].to_vec(),
        };
        name.resize(MAX_NAME + 1, 0);
        let mut entry = 0;
        // SAFETY: the name is terminated, and padded beyond the size of any provider's names.
        let inserted = unsafe {
            sys::fi_av_insert(self.vector.0, name.as_ptr().cast(), 1, &mut entry, 0, null_mut())
        };
        (inserted == 1).then_some(Destination(entry))
    }

    /// Frees the entry, unless a send still refers to it.
    pub fn remove(&mut self, mut destination: Destination) {
        if self.sends.get(&destination).is_none_or(|&count| count == 0) {
            self.sends.remove(&destination);
            self.armed = false;
            // SAFETY: the entry came from this vector, and no operation uses it.
            unsafe { sys::fi_av_remove(self.vector.0, &mut destination.0, 1, 0) };
        }
    }

    /// Sends the packet that `fill` writes. False means not now: no connection yet, or no room.
    pub fn send(&mut self, to: Destination, fill: impl FnOnce(&mut [u8]) -> usize) -> bool {
        if self.sends.get(&to).is_some_and(|&count| count >= MAX_SENDS)
            || (self.free.is_empty() && self.grow().is_err())
        {
            return false;
        }
        let Some(&index) = self.free.last() else { return false };
        let slot = self.buffers.slot(index);
        self.armed = false;
        // SAFETY: the slot is idle, so it is ours until the call; then it is left alone until its
        // completion is read or the endpoint is closed.
        let status = unsafe {
            let length = fill(slice::from_raw_parts_mut(slot.packet, MAX_PACKET)).min(MAX_PACKET);
            sys::fi_send(
                self.endpoint.0,
                slot.packet.cast(),
                length,
                slot.descriptor,
                to.0,
                slot.context,
            )
        };
        if status == 0 {
            self.free.pop();
            self.slots[index] = Use::Sending(to);
            *self.sends.entry(to).or_default() += 1;
        }
        status == 0
    }

    /// Reads one batch of completions and returns their number. A failed receive, as of a packet
    /// that is too large, is passed on as an empty packet.
    pub fn progress(&mut self, mut receive: impl FnMut(&[u8])) -> usize {
        if self.armed {
            return 0;
        }
        let mut entries = [sys::fi_cq_msg_entry::default(); BATCH];
        let count = self.queue.read(&mut entries);
        for entry in &entries[..count] {
            self.complete(entry.op_context, entry.len, &mut receive);
        }
        self.post_receives();
        count
    }

    fn complete(&mut self, context: *mut c_void, length: usize, receive: &mut impl FnMut(&[u8])) {
        let Some(index) = self.buffers.index_of(context) else { return };
        match std::mem::replace(&mut self.slots[index], Use::Idle) {
            Use::Idle => {}
            Use::Receiving => {
                let packet = self.buffers.slot(index).packet;
                // SAFETY: the provider has handed the slot back, and it holds `MAX_PACKET` bytes.
                receive(unsafe { slice::from_raw_parts(packet, length.min(MAX_PACKET)) });
                self.unposted.push(index);
            }
            Use::Sending(to) => {
                self.sends.entry(to).and_modify(|count| *count -= 1);
                self.free.push(index);
            }
        }
    }

    fn post_receives(&mut self) {
        while let Some(&index) = self.unposted.last() {
            let (slot, anyone) = (self.buffers.slot(index), sys::fi_addr_t::MAX);
            // SAFETY: the slot is idle, and is left alone until its completion is read.
            let status = unsafe {
                sys::fi_recv(
                    self.endpoint.0,
                    slot.packet.cast(),
                    MAX_PACKET,
                    slot.descriptor,
                    anyone,
                    slot.context,
                )
            };
            if status != 0 {
                return;
            }
            self.slots[index] = Use::Receiving;
            self.unposted.pop();
        }
    }

    fn grow(&mut self) -> Result<(), Error> {
        self.buffers.grow(self.mr_mode, &self.domain, &self.endpoint)?;
        let first = self.slots.len();
        self.slots.resize(first + SLOTS_PER_BLOCK, Use::Idle);
        let list = if first < self.receives { &mut self.unposted } else { &mut self.free };
        list.extend(first..first + SLOTS_PER_BLOCK);
        Ok(())
    }

    /// Gives back the send buffers that a burst has left over.
    pub fn trim(&mut self) {
        let in_use = self.slots.iter().rposition(|&slot| slot != Use::Idle).unwrap_or(0);
        let keep = (in_use.max(self.receives) + 1).next_multiple_of(SLOTS_PER_BLOCK);
        self.buffers.truncate(keep);
        self.slots.truncate(keep);
        self.free.retain(|&index| index < keep);
    }

    /// What to sleep on. Without one, the endpoint must be polled.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queue.descriptor()
    }

    /// Prepares to sleep. False if there is more to do first.
    pub fn arm(&mut self) -> bool {
        if self.descriptor().is_none() {
            return true;
        }
        self.armed = self.armed || self.queue.try_wait(&self.fabric);
        self.armed
    }

    pub fn disarm(&mut self) {
        self.armed = false;
    }
}
