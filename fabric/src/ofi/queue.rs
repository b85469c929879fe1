//! A completion queue, and the way to sleep on it.

use std::{
    ffi::c_int,
    os::fd::{BorrowedFd, RawFd},
    ptr::null_mut,
};

use plaitfs_libfabric_sys as sys;

use super::{Object, provider::TCP};
use crate::Error;

pub(super) struct Queue {
    queue: Object<sys::fid_cq>,
    /// In libfabric 1.17 the TCP provider's `fi_trywait` does nothing, so the queue's descriptor
    /// stays readable for ever after the first completion. `fi_wait` on a wait set does clear it.
    /// Wait sets are deprecated in 2.0, which has no need of one.
    wait_set: Option<Object<sys::fid_wait>>,
    descriptor: Option<RawFd>,
}

impl Queue {
    pub fn open(
        provider: &str,
        fabric: &Object<sys::fid_fabric>,
        domain: &Object<sys::fid_domain>,
    ) -> Result<Self, Error> {
        let open = |wait_obj, wait_set| {
            let format = sys::FI_CQ_FORMAT_MSG;
            let mut attributes =
                sys::fi_cq_attr { format, wait_obj, wait_set, ..Default::default() };
            // SAFETY: the domain and any wait set are open, and the attributes outlive the call.
            Object::open("fi_cq_open", |out| unsafe {
                sys::fi_cq_open(domain.0, &mut attributes, out, null_mut())
            })
        };
        // SAFETY: `fi_version` only returns a number.
        let major_version = unsafe { sys::fi_version() } >> 16;
        if provider == TCP[0]
            && major_version < 2
            && let Ok(set) = open_wait_set(fabric)
            && let Some(descriptor) = descriptor_of(&set)
            && let Ok(queue) = open(sys::FI_WAIT_SET, set.0)
        {
            return Ok(Self { queue, wait_set: Some(set), descriptor: Some(descriptor) });
        }
        if let Ok(queue) = open(sys::FI_WAIT_FD, null_mut())
            && let Some(descriptor) = descriptor_of(&queue)
        {
            return Ok(Self { queue, wait_set: None, descriptor: Some(descriptor) });
        }
        Ok(Self { queue: open(sys::FI_WAIT_NONE, null_mut())?, wait_set: None, descriptor: None })
    }

    pub fn fid(&self) -> *mut sys::fid {
        self.queue.fid()
    }

    /// Returns the number of entries filled. An operation that failed has a length of 0.
    pub fn read(&mut self, entries: &mut [sys::fi_cq_msg_entry]) -> usize {
        // SAFETY: the entries are of the queue's format, and we say how many there are.
        let mut count =
            unsafe { sys::fi_cq_read(self.queue.0, entries.as_mut_ptr().cast(), entries.len()) };
        if count == -(sys::FI_EAVAIL as isize) {
            let mut error = sys::fi_cq_err_entry::default();
            // SAFETY: the entry is writable, and offers no buffer for the provider's details.
            count = unsafe { sys::fi_cq_readerr(self.queue.0, &mut error, 0) }.min(1);
            entries[0] =
                sys::fi_cq_msg_entry { op_context: error.op_context, ..Default::default() };
        }
        usize::try_from(count).unwrap_or(0)
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the queue is.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Whether the queue is empty, and the descriptor will tell when that changes.
    pub fn try_wait(&mut self, fabric: &Object<sys::fid_fabric>) -> bool {
        // SAFETY: all three objects are open, and belong together.
        unsafe {
            match &self.wait_set {
                Some(set) => sys::fi_wait(set.0, 0) == -(sys::FI_ETIMEDOUT as c_int),
                None => sys::fi_trywait(fabric.0, &mut self.queue.fid(), 1) == 0,
            }
        }
    }
}

fn open_wait_set(fabric: &Object<sys::fid_fabric>) -> Result<Object<sys::fid_wait>, Error> {
    let mut attributes = sys::fi_wait_attr { wait_obj: sys::FI_WAIT_FD, flags: 0 };
    // SAFETY: the fabric is open, and the attributes outlive the call.
    Object::open("fi_wait_open", |out| unsafe { sys::fi_wait_open(fabric.0, &mut attributes, out) })
}

/// `object` was opened with `FI_WAIT_FD`.
fn descriptor_of<T>(object: &Object<T>) -> Option<RawFd> {
    let mut descriptor: RawFd = -1;
    let out = (&raw mut descriptor).cast();
    // SAFETY: for FI_WAIT_FD, FI_GETWAIT writes one descriptor.
    let status = unsafe { sys::fi_control(object.fid(), sys::FI_GETWAIT as c_int, out) };
    (status == 0 && descriptor >= 0).then_some(descriptor)
}
